"""A backend's ``inspect_mean`` and ``reduction_of``, from what has been watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from distcore.training.losses import Mean
from distcore.training.reductions.terms import LossTerms
from distcore.training.reductions.watching import Watcher


class LossInspector(Watcher):
    """Tells how a loss was reduced, for a framework whose graph does not keep the operands.

    The backend wraps its framework's operations with the ``watch_`` methods, and calls ``forget`` before each loss.
    """

    def inspect_mean(self, loss: Any, samples: int, micro_size: int | None, count_padding: Callable[[], int]) -> Mean:
        """How to weigh a loss of so many samples. ``count_padding`` is for one that hides how it was reduced."""
        return LossTerms(self, loss, (samples, micro_size or samples)).mean(samples, count_padding)

    def reduction_of(self, loss: Any) -> Literal["mean", "sum"] | None:
        return LossTerms(self, loss).reduction()
