"""How ``distcore rehearse`` and ``distcore verify`` watch the Engines of a script that they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from distcore.training.micro_batches import MicroBatch


class EngineObserver:
    """Hears what every Engine of this process does. Each method gets that Engine, and is called on every rank."""

    def after_build(self, engine: Any) -> None:
        """The model is laid out, and has its optimizer."""

    def before_passes(self, engine: Any, micro_batches: Sequence[MicroBatch]) -> None:
        """A step is about to train on these. It is not called where the script runs the passes itself."""

    def after_step(self, engine: Any, loss: float) -> None:
        """The weights have been updated, or the update has been skipped."""

    def after_save(self, engine: Any, path: str) -> None:
        """A save is written, or is being written in the background."""

    def after_load(self, engine: Any, path: str) -> None:
        """A save has been read."""


#: It is empty in a real job.
observers: list[EngineObserver] = []
