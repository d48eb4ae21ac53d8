"""Show how far ``engine.train`` has got: a bar on a terminal, and otherwise a line now and then."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from distcore.training.metrics import Metrics

_SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_REDRAWS = 0.2


class Progress:
    """Only the main rank has one."""

    def __init__(self, step: int, last_step: int | None, metrics: Callable[[], Metrics]) -> None:
        self._last_step = last_step
        self._metrics = metrics
        self._step = step
        self._step_shown = step
        self._values: dict[str, float] = {}
        self._due = 0.0
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

            self._bar = tqdm(initial=step, total=last_step, unit="step", dynamic_ncols=True)

    def update(self, step: int, values: Mapping[str, float]) -> None:
        """``values`` are the loss and what the script has logged. Each is shown until it has a new value."""
        self._step = step
        self._values.update(values)
        if time.monotonic() >= self._due:
            self._show()

    def close(self) -> None:
        if self._step != self._step_shown:
            self._show()
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> None:
        metrics = self._metrics()
        parts = [f"{name} {value:.4g}" for name, value in self._values.items()]
        parts.append(f"{metrics.samples_per_second:,.1f} samples/s")
        if self._bar is None:
            self._print_line(parts, metrics.seconds_per_step)
        else:
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
            self._bar.update(self._step - self._step_shown)
        self._step_shown = self._step
        self._due = time.monotonic() + (_SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_REDRAWS)

    def _print_line(self, parts: list[str], seconds_per_step: float) -> None:
        where = f"step {self._step}"
        if self._last_step is not None:
            where += f"/{self._last_step}"
            seconds = round(max(self._last_step - self._step, 0) * seconds_per_step)
            parts.append(f"{datetime.timedelta(seconds=seconds)} left")
        print(f"{where}: {', '.join(parts)}", file=sys.stderr, flush=True)
