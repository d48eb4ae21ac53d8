"""Keeps backends working that were written against the Engine's first hooks, whose names began with an underscore."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distcore

#: Each helper's first name, and its name today.
_HELPERS = {
    "_build_hollow": "build_on_meta_device",
    "_losses": "losses",
    "_make_optimizer": "create_optimizer",
    "_parts": "parts",
    "_replace_data": "replace_data",
    "_require_same": "require_same_model",
    "_together": "together",
}


class ReleasedHooks(distcore.Engine[nn.Module, torch.optim.Optimizer, torch.Tensor]):
    """Each public hook calls the one that it has replaced, unless a backend overrides the public one."""

    _build: Callable[[Any], None]
    _backward: Callable[[torch.Tensor], None]
    _update: Callable[[float], float]
    _save_state: Callable[[Path], None]
    _load_state: Callable[[Path, Mapping[str, Any]], None]

    def lay_out(self, model: nn.Module | Callable[[], nn.Module]) -> None:
        """Set ``model`` from a module or a factory, sharded and with rank 0's weights; call ``create_optimizer``."""
        self._build(model)

    def add_gradients(self, loss: torch.Tensor) -> None:
        self._backward(loss)

    def apply_gradients(self, scale: float) -> float:
        norm = float(self._update(scale))
        if not math.isfinite(norm) and self.strategy.plan.precision != "fp16":  # _update() skipped only in fp16
            raise distcore.DistcoreError(
                f"the gradient of step {self.steps + 1} is not finite, and the backend {self.strategy.name} may have "
                "applied it; resume from the last checkpoint"
            )
        return norm

    def write_state(self, folder: Path) -> Iterable[Path] | None:
        self._save_state(folder)
        return None

    def read_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self._load_state(folder, manifest)

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        self._run(micro_batches, is_training)

    def _run(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        super().run_micro_batches(micro_batches, is_training)


for _old, _new in _HELPERS.items():
    setattr(ReleasedHooks, _old, property(lambda engine, name=_new: getattr(engine, name)))  # type: ignore[misc]
