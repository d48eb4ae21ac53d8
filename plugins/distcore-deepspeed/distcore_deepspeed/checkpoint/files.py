"""Read DeepSpeed's checkpoint files parameter by parameter.

DeepSpeed loads them only into the layout that wrote them, and its converter knows only Adam. The files are mapped into
memory, so a rank reads only the parts that it copies. Beside them, ``summary-STAGE.pt`` has what they lack:

- ``shapes``: every parameter's shape.
- ``members``: for each of the optimizer's groups, the names that this stage of the pipeline gave to DeepSpeed.
- ``groups``: each group's settings. Version 1 left out the groups that DeepSpeed had dropped.
- Since version 2: ``all_members``, with frozen ones and those of other stages; ``scalars``, the step counts of
  parameters that have been unused; and ``aliases``, the model's names for a pipeline's entries.

An engine with no optimizer writes its whole state to ``weights.pt`` instead of DeepSpeed's files.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.constants import PARAM_ALIGNMENT_PADDINGS

import distcore
from distcore_deepspeed.guard.state import WEIGHTS, ParameterState, State
from distcore_deepspeed.internals.lifecycle import COUNTERS, SCALER_FIELDS
from distcore_deepspeed.internals.slices import Slice, group_slices, shard_slices

VERSION = 2
TAG = "deepspeed"
WEIGHTS_FILE = "weights.pt"
Record = dict[str, Any]


class SavedState:
    """One save.

    ``aliases`` and ``trainable`` describe the current model, and stand in for what version 1 did not store.
    """

    def __init__(
        self, folder: Path, manifest: Mapping[str, Any], aliases: Mapping[str, str], trainable: Collection[str]
    ) -> None:
        parallel = manifest["parallel"]
        self._folder = folder
        self._trainable = trainable
        self._zero_stage = parallel.get("zero_stage", 0)
        self._stages = parallel.get("pipeline_stage", 1)
        self._ranks = manifest["world_size"] // self._stages
        summaries = [_read(folder / f"summary-{stage}.pt") for stage in range(self._stages)]
        self.version: int = summaries[0]["version"]
        if self.version > VERSION:
            raise distcore.DistcoreError(f"its format has version {self.version}; upgrade distcore-deepspeed")
        self._aliases = summaries[0].get("aliases", aliases)
        self.shapes: dict[str, list[int]] = {plain_name(name): size for name, size in summaries[0]["shapes"].items()}
        self.parameters: dict[str, ParameterState] = defaultdict(ParameterState)
        #: The entries of the model's state that are not parameters.
        self.buffers: dict[str, object] = {}
        #: The parameters that have master weights or optimizer state.
        self.trained: set[str] = set()
        #: DeepSpeed's counters, loss scale and scheduler.
        self.progress: Record = {}
        self._read_groups(summaries)
        if (folder / WEIGHTS_FILE).exists():
            self._add_entries(_read(folder / WEIGHTS_FILE).items())
            return
        for stage, summary in enumerate(summaries):
            self._read_stage(stage, summary)
        for name, scalars in summaries[0].get("scalars", {}).items():
            self.parameters[plain_name(name)].scalars = scalars

    def _read_groups(self, summaries: Sequence[Record]) -> None:
        stages = [summary["members"] for summary in summaries]
        members = summaries[0].get("all_members") or [[*itertools.chain(*each)] for each in zip(*stages, strict=True)]
        self.members = [set(map(plain_name, names)) for names in members]
        self.settings: list[State] = summaries[0]["groups"]
        if len(self.settings) < len(members):
            kept = iter(self.settings)
            self.settings = [next(kept) if names else {} for names in members]

    def _read_stage(self, stage: int, summary: Record) -> None:
        files = self._folder / TAG
        ranks = range(self._ranks)
        prefixes = [f"zero_pp_rank_{rank}_" for rank in ranks] if self._zero_stage == 3 else [""]
        models = [_read(files / f"{prefix}mp_rank_{stage:02d}_model_states.pt") for prefix in prefixes]
        if self._stages > 1:
            layer = _read(files / f"layer_{stage:02d}-model_states.pt")
            keys = {key: f"{stage}.{key}" for key in layer if f"{stage}.{key}" in self._aliases}
            self._add_entries((self._aliases[alias], layer[key]) for key, alias in keys.items())
        else:
            self._add_entries(models[0]["module"].items())
        for rank, model in enumerate(models if self._zero_stage == 3 else ()):
            for name, shard in model["frozen_param_fragments"].items():
                piece = next(shard_slices([self._size(plain_name(name))], rank, self._ranks))
                self.parameters[plain_name(name)].add(piece, shard, {})
        groups = [list(map(plain_name, names)) for names in summary["members"] if names or self._stages > 1]
        wrapper = models[0]["optimizer"]
        if self.version == 1 and wrapper and "param_groups" not in wrapper:  # in half precision, it dropped the frozen
            groups = [[name for name in names if name in self._trainable] for names in groups]
        if models[0]["param_shapes"]:  # ZeRO may have reordered or divided the groups
            groups = [[plain_name(self._aliases.get(key, key)) for key in each] for each in models[0]["param_shapes"]]
        if not wrapper or "single_partition_of_fp32_groups" in wrapper:
            names = [f"zero_pp_rank_{rank}_mp_rank_{stage:02d}_optim_states.pt" for rank in ranks]
            prefix = "bf16_" if (files / f"bf16_{names[0]}").exists() else ""
            partitions = [_read(files / f"{prefix}{name}")["optimizer_state_dict"] for name in names]
            self._add_flat(groups, partitions)
            wrapper = partitions[0]
        elif "fp32_groups_flat" in wrapper:
            self._add_flat(groups, [wrapper])
        else:
            self._add_whole(groups, wrapper)
        self.progress = _progress(wrapper | models[0])

    def _size(self, name: str) -> int:
        return math.prod(self.shapes.get(name, [0]))  # a pipeline's placeholder is not among them

    def _add_entries(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Take a module's ``state_dict``, in which at stage 3 the parameters are empty."""
        for key, value in entries:
            if (name := plain_name(key)) not in self.shapes:
                self.buffers[name] = value
            elif value.numel():
                self.parameters[name].pieces = {0: {WEIGHTS: value.reshape(-1)}}

    def _forget_rounded(self, name: str) -> None:
        """Master weights take the place of the module's, and of those of a pipeline's earlier stage."""
        self.parameters[name] = ParameterState()
        self.trained.add(name)

    def _add_flat(self, groups: Sequence[Sequence[str]], partitions: Sequence[Record]) -> None:
        for name in itertools.chain(*groups):
            self._forget_rounded(name)
        firsts = [0] * len(groups)
        for rank, partition in enumerate(partitions):
            masters = _either(partition, "fp32_flat_groups", "single_partition_of_fp32_groups", "fp32_groups_flat")
            states = itertools.chain(*_states(_either(partition, "optimizer_state_dict", "base_optimizer_state")))
            paddings = partition.get(PARAM_ALIGNMENT_PADDINGS) or [None] * len(groups)
            for index, (names, master, state) in enumerate(zip(groups, masters, states, strict=True)):
                sizes = [self._size(name) for name in names]
                if self._zero_stage == 3:
                    slices = shard_slices(sizes, rank, self._ranks)
                else:
                    slices = group_slices(sizes, paddings[index], firsts[index], len(master))
                for name, piece in zip(names, slices, strict=True):
                    self.parameters[name].add(piece, master, state)
                firsts[index] += len(master)

    def _add_whole(self, groups: Sequence[Sequence[str]], wrapper: Record) -> None:
        for index, states in enumerate(_states(wrapper.get("optimizer_state_dict", wrapper))):
            for place, (name, state) in enumerate(zip(groups[index], states, strict=False)):
                if "fp32_groups" in wrapper:
                    weights = wrapper["fp32_groups"][index][place]
                elif state:
                    weights = self.parameters[name].pieces[0][WEIGHTS].view(self.shapes[name])
                else:
                    continue
                self._forget_rounded(name)
                self.parameters[name].add(Slice(0, 0, weights.numel()), weights, state)


def plain_name(name: str) -> str:
    """Without the level that ``torch.compile`` adds."""
    return name.replace("_orig_mod.", "")


def _progress(saved: Record) -> Record:
    """What ``restore_progress`` takes, from the entries of DeepSpeed's engine and its optimizer."""
    progress = {name: saved[name] for name in (*COUNTERS, "lr_scheduler")}
    if saved.get("dynamic_loss_scale"):
        scaler = vars(saved["loss_scaler"]) if "loss_scaler" in saved else saved
        progress["loss_scaler"] = {name: scaler[name] for name in SCALER_FIELDS if name in scaler}
    return progress


def _states(optimizer: Record) -> list[list[State]]:
    """From an optimizer's ``state_dict``, the state of each tensor in each group."""
    return [[optimizer["state"].get(key, {}) for key in group["params"]] for group in optimizer["param_groups"]]


def _either(record: Record, *keys: str) -> Any:
    return next(record[key] for key in keys if key in record)


def _read(file: Path) -> Record:
    record: Record = torch.load(file, map_location="cpu", weights_only=False, mmap=True)
    return record
