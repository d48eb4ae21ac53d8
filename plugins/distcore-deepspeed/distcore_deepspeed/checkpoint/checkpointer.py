"""Write an engine's state, and copy a saved one into it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import deepspeed
import torch
from torch import nn

import distcore
import distcore_torch
from distcore_deepspeed.checkpoint.files import TAG, VERSION, WEIGHTS_FILE, SavedState, plain_name
from distcore_deepspeed.guard.groups import Groups
from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.guard.state import ParameterState
from distcore_deepspeed.internals import lifecycle
from distcore_deepspeed.internals.shards import Shards, own_shard
from distcore_deepspeed.internals.slices import shape_of


@dataclass(frozen=True)
class Checkpointer:
    """An Engine's parts. With no optimizer it has no ``guard`` and no ``groups``."""

    engine: distcore_torch.Backend
    native: deepspeed.DeepSpeedEngine
    guard: ZeroGuard | None
    groups: Groups | None
    shards: Shards | None
    #: The model's name for each entry that DeepSpeed saves under another.
    aliases: dict[str, str]

    def save(self, folder: Path) -> None:
        engine = self.engine
        strategy = self.engine.strategy
        action = f"save {folder.parent.parent}"
        summary = {"version": VERSION, "shapes": self._shapes(), "aliases": self.aliases, "members": [], "groups": []}
        with engine.together(action):
            (folder / TAG).mkdir(parents=True, exist_ok=True)
        if self.guard and self.groups:
            summary |= self._write_training_state(self.guard, self.groups, folder, action)
        weights = None if self.guard else engine.full_state()
        with engine.together(action):
            if weights is not None and strategy.is_main:
                torch.save(weights, folder / WEIGHTS_FILE)
            if strategy.data_rank == 0:
                stage = strategy.plan.layout.coordinates(strategy.environment.global_rank or 0)["pipeline"]
                torch.save(summary, folder / f"summary-{stage}.pt")

    def _write_training_state(self, guard: ZeroGuard, groups: Groups, folder: Path, action: str) -> dict[str, Any]:
        if self.engine.strategy.plan.parallel.offload == "nvme":
            self.engine.warn_once(
                "with offload to NVMe, load() will refuse this checkpoint; keep the weights with export()"
            )
        groups.find_new()
        guard.keep_edits()
        local = list(self.native.module.parameters())
        hidden = self.shards.hidden() if self.shards else nullcontext()
        # At stage 3, DeepSpeed saves only the parameters that it trains and those that are frozen.
        with hidden, _frozen([each for each in local if each not in groups.trained]), self.engine.together(action):
            lifecycle.write_checkpoint(self.native, folder, TAG)
        given = set(local) & groups.trained.keys()
        return {
            "members": [[groups.trained[each] for each in members if each in given] for members in groups.members],
            "all_members": groups.member_names(),
            "groups": groups.settings(),
            "scalars": guard.state_dict(),
        }

    def _shapes(self) -> dict[str, list[int]]:
        return {plain_name(name): list(shape_of(each)) for name, each in self.engine.model.named_parameters()}

    def read(self, folder: Path, manifest: Mapping[str, Any]) -> SavedState:
        """Open a save, and refuse on every rank one that does not fit. Nothing is changed yet."""
        parallel = self.engine.strategy.plan.parallel
        before = manifest["parallel"]
        trainable = {plain_name(name) for name, each in self.engine.model.named_parameters() if each.requires_grad}
        with self.engine.together(f"load {folder.parent.parent}"):
            was_on_nvme = before.get("offload") == "nvme" and manifest.get("optimizer")
            if was_on_nvme or (parallel.offload == "nvme" and self.guard):
                _refuse(
                    "DeepSpeed does not restore what is offloaded to NVMe", "offload to cpu in a job that must resume"
                )
            stages = before.get("pipeline_stage", 1)
            if "files" not in manifest and stages not in (1, parallel.pipeline_stage):
                problem = f"it is in the first format, and was saved with parallel.pipeline_stage {stages}"
                _refuse(problem, f"resume with {stages} stages and save again")
            saved = SavedState(folder, manifest, self.aliases, trainable)
            shapes = self._shapes()
            for name in shapes | saved.shapes:
                if (old := saved.shapes.get(name, "absent")) != (new := shapes.get(name, "absent")):
                    _refuse(f"the parameter {name} is {old} there, and {new} in this model", "build the same model")
            for name in self._buffer_keys().keys() - saved.buffers.keys():
                if stages == 1:  # a pipeline saves only what its layers hold
                    _refuse(f"it has no buffer {name}", "build the same model")
            self._match_groups(saved)
        return saved

    def _buffer_keys(self) -> dict[str, str]:
        """The keys of the model's state that are not parameters, by their plain names."""
        state = self.engine.model.state_dict(keep_vars=True)
        return {plain_name(key): key for key, value in state.items() if not isinstance(value, nn.Parameter)}

    def _match_groups(self, saved: SavedState) -> list[int]:
        """For each of the optimizer's groups, the index of the saved one."""
        if self.groups is None:
            return []
        self.groups.find_new()
        members = [set(map(plain_name, names)) for names in self.groups.member_names()]
        if len(members) != len(saved.members):
            problem = f"its optimizer has {len(saved.members)} groups, and this one has {len(members)}"
            _refuse(problem, "build the same groups, and call any add_param_group before load()")
        if lost := sorted(saved.trained.intersection(saved.shapes).difference(*members)):
            _refuse(f"its optimizer trains {lost[0]}, and this one does not have it", "build the same optimizer")
        return distcore_torch.match_by_members(members, saved.members)

    def restore(self, saved: SavedState) -> list[int]:
        """Copy the save into the engine, and return the index of the saved group for each of the optimizer's."""
        model = self.engine.model
        local = set(self.native.module.parameters())
        states = {each: saved.parameters[plain_name(name)] for name, each in model.named_parameters() if each in local}
        if self.shards:
            self.shards.release()
        for parameter, state in states.items():
            _restore_weights(parameter, state)
        keys = self._buffer_keys()
        model.load_state_dict({keys[name]: each for name, each in saved.buffers.items() if name in keys}, strict=False)
        order = self._match_groups(saved)
        if self.guard and self.groups:
            self.guard.restore(states)
            lifecycle.restore_progress(self.native, saved.progress)
            self.groups.restore_settings([saved.settings[index] for index in order])
        if self.shards:
            self.shards.note_new_weights()
        return order


def _restore_weights(parameter: nn.Parameter, state: ParameterState) -> None:
    if shard := own_shard(parameter):
        state.copy_to(shard[1], start=shard[0])
        return
    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
        state.copy_to(parameter)


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    trainable = [parameter.requires_grad_(False) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _refuse(problem: str, fix: str) -> NoReturn:
    raise distcore.DistcoreError(f"{problem}; {fix}, or carry the weights over with export()")
