"""Write a backend's state, and copy a saved one into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import deepspeed

import distcore
import distcore_torch
from distcore_deepspeed.checkpoint.older import read_older
from distcore_deepspeed.checkpoint.optimizers import LocalOptimizer
from distcore_deepspeed.checkpoint.weights import LocalWeights
from distcore_deepspeed.guard.groups import Groups
from distcore_deepspeed.internals import lifecycle
from distcore_torch.checkpoint import OptimizerState, SavedState, TrainingState

_ONLY_WEIGHTS = "so a checkpoint has only the weights, which load(only='model') takes"


@dataclass(frozen=True)
class Opened:
    """A save that fits the model."""

    state: SavedState
    #: What ``restore_progress`` takes.
    progress: Mapping[str, Any]
    #: The names of the parameters that have optimizer state.
    trained: set[str]


@dataclass(frozen=True)
class ZeroCheckpointer:
    """The parts of a backend, until DeepSpeed is started again. Every method is a collective."""

    backend: distcore_torch.Backend
    native: deepspeed.DeepSpeedEngine
    weights: LocalWeights
    #: None where there is no optimizer.
    groups: Groups | None

    def _optimizers(self) -> list[LocalOptimizer]:
        guard = self.weights.guard
        if guard is None or self.groups is None:
            return []
        self.groups.find_new()
        return [LocalOptimizer(optimizer, guard, self.groups) for optimizer in self.backend.optimizers]

    @property
    def _is_on_nvme(self) -> bool:
        return self.weights.guard is not None and self.weights.guard.is_on_nvme

    def save(self, save: distcore.NewSave) -> None:
        weights = self.weights.to_save()
        progress = lifecycle.read_progress(self.native)
        state = TrainingState(weights, self._optimizer_states(weights), _shared_scale(progress), progress)
        self.backend.checkpointer.write(save, state)

    def _optimizer_states(self, weights: Mapping[str, Any]) -> list[OptimizerState]:
        if self._is_on_nvme:
            self.backend.warn_once(f"the optimizer's state is on NVMe, {_ONLY_WEIGHTS}")
            return []
        optimizers = self._optimizers()
        states = [optimizer.to_save(weights) for optimizer in optimizers]
        has_own_tensors = any(tensor.ndim for state in states for tensor in self.backend.tensors_in(state.own))
        if has_own_tensors and optimizers[0].is_flat:
            self.backend.warn_once(f"the optimizer keeps tensors that belong to no parameter's state, {_ONLY_WEIGHTS}")
            return []
        return states

    def open(self, save: distcore.OpenSave, aliases: Mapping[str, str]) -> Opened:
        """Refuse a save of another model. ``aliases`` are for ``read_older``."""
        checkpointer = self.backend.checkpointer
        with self.backend.together(f"load {save}"):
            if self._is_on_nvme and not save.only_model:
                raise distcore.DistcoreError(
                    "an optimizer's state cannot be restored to NVMe; offload to cpu, or pass only='model'"
                )
            if SavedState.is_in(save):
                state = checkpointer.open(save)
                progress = _own_scale(state.loss_scale) | dict(state.private)
            else:
                older = read_older(save, self.backend.strategy.plan, self.weights.whole_state(), aliases)
                state = checkpointer.open(save, older.contents())
                progress = older.progress
            state.require_model(self.weights.shapes())
            count = 0 if save.only_model else len(self.backend.optimizers)
            trained = {name for index in range(count) for name in state.optimizer_entries(index)}
        return Opened(state, progress, trained)

    def restore(self, save: distcore.OpenSave, opened: Opened) -> None:
        saved = opened.state
        optimizers = [] if save.only_model else self._optimizers()
        with self.backend.together(f"load {save}"):
            restorations = [optimizer.check(saved, index) for index, optimizer in enumerate(optimizers)]
        self.weights.keep_edits()
        with self.backend.together(f"load {save}"):
            objects = saved.read(self.weights.targets())
            if objects:
                self.backend.model.load_state_dict(objects, strict=False)
            for index, optimizer in enumerate(optimizers):
                optimizer.restore(saved, index, restorations[index])
        self.weights.finish_reading(saved)
        if optimizers:
            lifecycle.restore_progress(self.native, opened.progress)


def _shared_scale(progress: Mapping[str, Any]) -> tuple[float, int] | None:
    """DeepSpeed's loss scale as other backends store theirs: its value, and the steps since it last overflowed."""
    scaler = progress.get("loss_scaler")
    if scaler is None:
        return None
    return float(scaler["cur_scale"]), scaler["cur_iter"] - scaler["last_overflow_iter"] - 1


def _own_scale(shared: tuple[float, int] | None) -> dict[str, Any]:
    if shared is None:
        return {}
    value, good_steps = shared
    return {"loss_scaler": {"cur_scale": value, "cur_iter": good_steps, "last_overflow_iter": -1}}
