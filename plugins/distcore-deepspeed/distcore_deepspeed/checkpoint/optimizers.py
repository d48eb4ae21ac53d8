"""An optimizer's state by parameter name, out of ZeRO's master tensors and back into them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import distcore
from distcore_deepspeed.guard.groups import Groups
from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.guard.state import SCALARS, WEIGHTS, State
from distcore_deepspeed.internals.slices import Master, shape_of
from distcore_torch.checkpoint import FlatShard, OptimizerState, Restoration, SavedState, capture


@dataclass(frozen=True)
class LocalOptimizer:
    """One rank's part of one of the script's optimizers."""

    optimizer: Optimizer
    guard: ZeroGuard
    groups: Groups

    def _masters(self) -> list[Master]:
        """They are told by their groups, since with a partial offload DeepSpeed gives some to another optimizer."""
        own = set(map(id, self.optimizer.param_groups))
        given = self.groups.given()
        return [master for master in self.guard.masters if id(given[master.group]) in own]

    def _held(self) -> Iterator[tuple[Master, nn.Parameter, str]]:
        """Each parameter of which this rank updates some elements, with its master tensor and its name."""
        for master in self._masters():
            for parameter, piece in master.slices.items():
                if piece.size and parameter in self.groups.trained:
                    yield master, parameter, self.groups.trained[parameter]

    @property
    def is_flat(self) -> bool:
        return self.guard.masters[0].is_flat

    def to_save(self, names: Collection[str]) -> OptimizerState:
        """Views of the state of the parameters in ``names``."""
        with self._as_torch_sees_it() as stand_ins:
            captured = capture(self.optimizer, stand_ins)
        states = self.guard.state.own_states()
        by_name = {}
        for _, parameter, name in self._held():
            state = states[parameter]
            if name in names and state.scalars is not None:
                ((start, tensors),) = state.pieces.items()
                shards = {key: FlatShard(flat, start, shape_of(parameter)) for key, flat in tensors.items()}
                del shards[WEIGHTS]
                by_name[name] = shards | state.scalars
        return OptimizerState(captured.groups, self.groups.member_names(self.optimizer), by_name, captured.own)

    def check(self, saved: SavedState, index: int) -> Restoration:
        """Refuse a saved optimizer that does not fit. Nothing is changed."""
        members = self.groups.member_names(self.optimizer)
        with self._as_torch_sees_it() as stand_ins:
            restoration = Restoration(self.optimizer, stand_ins, saved, index, [members])
        lost = sorted(set(saved.optimizer_entries(index)).difference(*members))
        if lost:
            raise distcore.DistcoreError(f"its optimizer trains {lost[0]}, and this one does not; build the same one")
        if self.is_flat and any(len(tensor.shape) for tensor in restoration.by_key.values()):
            raise distcore.DistcoreError(
                "its optimizer keeps tensors outside its parameters' state, which ZeRO cannot divide; "
                "resume on the backend torch, or pass only='model'"
            )
        return restoration

    def restore(self, saved: SavedState, index: int, restoration: Restoration) -> None:
        entries = saved.optimizer_entries(index)
        targets: dict[str, State] = {}
        scalars: dict[nn.Parameter, State] = {}
        for master, parameter, name in self._held():
            if name in entries:
                scalars[parameter], shards = self._allocate(master, parameter, entries[name])
                targets[name] = scalars[parameter] | shards
        saved.read({}, [*[{}] * index, targets], restoration.by_key)
        for master in self._masters():
            self.guard.state.restore_scalars(master, {parameter: scalars.get(parameter) for parameter in master.slices})
        with self._as_torch_sees_it():
            restoration.apply()

    def _allocate(self, master: Master, parameter: nn.Parameter, entries: State) -> tuple[State, State]:
        """Memory for a parameter's saved entries: those that every rank keeps whole, and views of the others."""
        shape = shape_of(parameter)
        piece = master.slices[parameter]
        scalars = {}
        shards = {}
        for key, outline in entries.items():
            if not torch.is_tensor(outline):
                scalars[key] = outline
            elif outline.shape == shape and key not in SCALARS:
                shards[key] = FlatShard(piece.of(self.guard.state.flat(master, key, outline.dtype)), piece.start, shape)
            else:
                scalars[key] = torch.empty_like(outline, device="cpu")
        return scalars, shards

    @contextmanager
    def _as_torch_sees_it(self) -> Iterator[Mapping[Any, str]]:
        """Let the optimizer's ``state_dict`` and ``load_state_dict`` run, for its settings and whatever else it keeps.

        It gives a stand-in name for each master tensor. A load replaces the groups and the state, which DeepSpeed and
        the guard refer to, so only what it has put into them apart from the parameters is kept.
        """
        groups = self.optimizer.param_groups
        state = self.optimizer.state
        with self.guard.state.showing_masters(self.groups.given(), as_for_a_step=False):
            tensors = [tensor for group in groups for tensor in group["params"]]
            try:
                yield {tensor: f"master tensor {number}" for number, tensor in enumerate(tensors)}
                for group, loaded in zip(groups, self.optimizer.param_groups, strict=True):
                    group.update(loaded)
                state.update({key: value for key, value in self.optimizer.state.items() if not torch.is_tensor(key)})
            finally:
                self.optimizer.param_groups = groups
                self.optimizer.state = state
