"""Notice the updates that were skipped because their gradient was not finite."""

from __future__ import annotations

import math
import warnings
from collections import deque
from typing import SupportsFloat

from distcore.errors import DistcoreError, DistcoreWarning
from distcore.training.workers import Workers

_RECENT_STEPS = 100


class UpdateLog:
    """Holds the last gradient norm, which may still be on the device, and raises when too many updates are skipped."""

    def __init__(self, strategy: Workers) -> None:
        self._is_main = strategy.is_main
        self._is_fp16 = strategy.plan.precision == "fp16"
        # In fp16 an overflow is routine, and a new job needs a run of them to find its loss scale.
        self._limit = 50 if self._is_fp16 else 10
        self._skipped_steps: deque[int] = deque(maxlen=self._limit)
        self._norm: float | None = None
        self._unchecked: tuple[int, SupportsFloat] | None = None

    def add(self, step: int, norm: SupportsFloat) -> bool:
        """Record an update, and tell whether it was applied, as far as is known without waiting for the device."""
        self._unchecked = step, norm
        if not isinstance(norm, float):
            return True
        self.last_norm()
        return math.isfinite(norm)

    def last_norm(self) -> float | None:
        """The norm of the last update, for which it waits if need be."""
        if self._unchecked is not None:
            (step, norm) = self._unchecked
            self._unchecked = None
            self._norm = float(norm)
            if not math.isfinite(self._norm):
                self._note_skipped(step)
        return self._norm

    def restart(self, norm: float | None) -> None:
        """Forget the skipped updates, as after loading a checkpoint whose last norm was ``norm``."""
        self._norm = norm
        self._unchecked = None
        self._skipped_steps.clear()

    def _note_skipped(self, step: int) -> None:
        self._skipped_steps.append(step)
        span = step - self._skipped_steps[0] + 1
        if len(self._skipped_steps) == self._limit and span <= _RECENT_STEPS:
            raise DistcoreError(
                f"the gradient was NaN or infinite in {self._limit} of the last {span} steps, up to step {step}; "
                "those updates were skipped, so the weights are unharmed: check the data and the loss function, "
                "or lower the learning rate"
            )
        if self._is_main and not self._is_fp16:
            message = f"step {step} was skipped, since its gradient is not finite (its norm is {self._norm})"
            warnings.warn(message, DistcoreWarning, stacklevel=2)
