"""The part of the model's state that one rank holds, under the model's own names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
from torch import nn

from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.internals.shards import Shards, own_shard, slice_of
from distcore_deepspeed.internals.slices import shape_of
from distcore_torch.checkpoint import FlatShard, SavedState, first_names


@dataclass(frozen=True)
class LocalWeights:
    """One rank's weights, which are the master weights where a parameter has those."""

    model: nn.Module
    guard: ZeroGuard | None
    shards: Shards | None
    #: Whether this rank is one of those that save an entry of the model's state, given its name and its value.
    is_saved_here: Callable[[str, object], bool]

    def whole_state(self) -> dict[str, Any]:
        """The model's state, with a tied parameter once."""
        first = first_names(self.model)
        return {name: value for name, value in self.model.state_dict(keep_vars=True).items() if first[name] == name}

    def shapes(self) -> dict[str, torch.Size | None]:
        state = self.whole_state()
        return {name: shape_of(value) if torch.is_tensor(value) else None for name, value in state.items()}

    def to_save(self) -> dict[str, Any]:
        """This rank's part of the state, with the script's latest edits. It is a collective."""
        self.keep_edits()
        own = {}
        for name, value in self.whole_state().items():
            if self.is_saved_here(name, value):
                own[name] = (self._view(value) or self._copy(value)) if isinstance(value, nn.Parameter) else value
        if self.shards:
            self.shards.gather_small()
        return own

    def keep_edits(self) -> None:
        """At stage 3, it leaves only the shards."""
        if self.guard:
            self.guard.keep_edits()
        elif self.shards:
            self.shards.release()

    def _view(self, parameter: nn.Parameter) -> FlatShard | None:
        """The memory in which this rank keeps its part; None where that is on NVMe or quantised."""
        shape = shape_of(parameter)
        master = self.guard and self.guard.master_of(parameter)
        if self.shards and not own_shard(parameter):
            return None
        if master:
            piece = master.slices[parameter]
            return FlatShard(piece.of(master.tensor), piece.start, shape)
        start, values = own_shard(parameter) or (0, parameter.detach().view(-1))
        return FlatShard(values, start, shape)

    def _copy(self, parameter: nn.Parameter) -> FlatShard:
        piece = slice_of(parameter)
        master = deepspeed.utils.safe_get_local_fp32_param(parameter) if self._has_master(parameter) else None
        if master is not None:
            return FlatShard(piece.of(master).to("cpu", copy=True), piece.start, shape_of(parameter))
        with deepspeed.zero.GatheredParameters([parameter]):
            values = parameter.detach().view(-1).narrow(0, piece.start, piece.size)
            return FlatShard(values.to("cpu", copy=True), piece.start, shape_of(parameter))

    def _has_master(self, parameter: nn.Parameter) -> bool:
        return self.guard is not None and self.guard.master_of(parameter) is not None

    def targets(self) -> dict[str, Any]:
        """What to read a save into. Call ``keep_edits`` before, and ``finish_reading`` once it has been read."""
        targets = {}
        for name, value in self.whole_state().items():
            if not isinstance(value, nn.Parameter):
                targets[name] = value
            elif not value.is_meta and (view := self._view(value)):
                targets[name] = view
        return targets

    def finish_reading(self, saved: SavedState) -> None:
        """Read what has no view, one parameter at a time, and bring the model up to date. It is a collective."""
        for name, value in self.whole_state().items():
            if self.shards and isinstance(value, nn.Parameter) and not self._view(value):
                whole = torch.empty(shape_of(value), dtype=torch.promote_types(value.dtype, torch.float32))
                saved.read({name: whole})
                with deepspeed.zero.GatheredParameters([value], modifier_rank=0):
                    value.data.copy_(whole)
                if self.guard:
                    self.guard.set_master_weights({value: whole})
        if self.guard and not self.guard.is_on_nvme:
            self.guard.copy_masters_to_model()
        elif self.shards:
            self.shards.note_new_weights()
