"""Read versions 1 and 2 of the format, which held DeepSpeed's own files, parameter by parameter.

DeepSpeed loads them only into the layout that wrote them, and its converter knows only Adam. The files are mapped into
memory, so a rank reads only the parts that it copies. Beside them, ``summary-STAGE.pt`` has what they lack:

- ``shapes``: every parameter's shape.
- ``members``: for each of the optimizer's groups, the names that this stage of the pipeline gave to DeepSpeed.
- ``groups``: each group's settings. Version 1 left out the groups that DeepSpeed had dropped.
- Since version 2: ``all_members``, with frozen ones and those of other stages; ``scalars``, the step counts of
  parameters that have been unused; and ``aliases``, the model's names for a pipeline's entries.

An engine with no optimizer wrote its whole state to ``weights.pt`` instead of DeepSpeed's files.
"""

from __future__ import annotations

import itertools
import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from deepspeed.checkpoint.constants import PARAM_ALIGNMENT_PADDINGS
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import nn

import distcore
from distcore_deepspeed.guard.state import WEIGHTS, ParameterState, State
from distcore_deepspeed.internals.lifecycle import COUNTERS, SCALER_FIELDS
from distcore_deepspeed.internals.slices import Slice, group_slices, shard_slices
from distcore_torch.checkpoint import FlatShard, older_values

_TAG = "deepspeed"
_WEIGHTS_FILE = "weights.pt"
#: The classes that DeepSpeed pickles, which hold only numbers.
_PLAIN_CLASSES: list[Any] = [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]
Record = dict[str, Any]


def read_older(
    save: distcore.OpenSave, plan: distcore.Plan, state: Mapping[str, Any], aliases: Mapping[str, str]
) -> OlderSave:
    """Open such a save, or refuse it.

    Args:
        save: The save.
        plan: This job's plan.
        state: This model's state, with a tied parameter once.
        aliases: In a pipeline, the model's name for each entry that DeepSpeed saves under another. Version 1 did not
            store them.
    """
    saved = save.manifest["parallel"]
    if saved.get("offload") == "nvme" and save.manifest.get("optimizer"):
        raise distcore.DistcoreError("it lacks what was offloaded to NVMe; carry the weights over with export()")
    stages = saved.get("pipeline_stage", 1)
    if "files" not in save.manifest and stages not in (1, plan.parallel.pipeline_stage):
        raise distcore.DistcoreError(
            f"it is in the first format, and was saved with parallel.pipeline_stage {stages}; "
            f"resume with {stages} stages and save again"
        )
    return OlderSave(save, state, aliases)


class OlderSave:
    """One save, which offers its tensors under the keys of today's format."""

    def __init__(self, save: distcore.OpenSave, state: Mapping[str, Any], aliases: Mapping[str, str]) -> None:
        parallel = save.manifest["parallel"]
        self._save = save
        self._state = {_plain_name(name): value for name, value in state.items()}
        self._zero_stage = parallel.get("zero_stage", 0)
        self._stages = parallel.get("pipeline_stage", 1)
        self._ranks = save.manifest["world_size"] // self._stages
        summaries = [self._read(f"summary-{stage}.pt") for stage in range(self._stages)]
        self._version: int = summaries[0]["version"]
        self._aliases = summaries[0].get("aliases", aliases)
        self._shapes: dict[str, list[int]] = {_plain_name(name): size for name, size in summaries[0]["shapes"].items()}
        self._parameters: dict[str, ParameterState] = defaultdict(ParameterState)
        #: The entries of the model's state that are not parameters.
        self._buffers: dict[str, object] = {}
        #: By key, each tensor. One that is stored in pieces is on the meta device, and has an entry in ``_pieces``.
        self.tensors: dict[str, torch.Tensor] = {}
        self._pieces: dict[str, tuple[ParameterState, str]] = {}
        #: DeepSpeed's counters, loss scale and scheduler.
        self.progress: Record = {}
        self._read_groups(summaries)
        if save.has(_WEIGHTS_FILE):
            self._add_entries(self._read(_WEIGHTS_FILE).items())
            return
        for stage, summary in enumerate(summaries):
            self._read_stage(stage, summary)
        for name, scalars in summaries[0].get("scalars", {}).items():
            self._parameters[_plain_name(name)].scalars = scalars

    def contents(self) -> tuple[OlderSave, Record]:
        """What ``Checkpointer.open`` takes."""
        whole = {}
        for name, value in self._state.items():
            # A pipeline saved only what its layers hold.
            if not isinstance(value, nn.Parameter) and (name in self._buffers or self._stages > 1):
                whole[f"model/{name}"] = self._buffers.get(name, value)
        for name, shape in self._shapes.items():
            state = self._parameters[name]
            self._offer(f"model/{name}", shape, state, WEIGHTS)
            if state.scalars is not None:
                for entry in set(state.keys) - {WEIGHTS}:
                    self._offer(f"optimizer/{name}/{entry}", shape, state, entry)
                whole |= {f"optimizer/{name}/{entry}": value for entry, value in state.scalars.items()}
        self.tensors |= {key: value for key, value in whole.items() if isinstance(value, torch.Tensor)}
        # Bytes would be taken for a pickle.
        objects = {
            key: pickle.dumps(value) if isinstance(value, bytes) else value
            for key, value in whole.items()
            if key not in self.tensors
        }
        return self, older_values(objects, self._settings or None, self._members, loss_scale=None)

    def _offer(self, key: str, shape: Sequence[int], state: ParameterState, entry: str) -> None:
        dtypes = (piece[entry].dtype for piece in state.pieces.values() if entry in piece)
        self.tensors[key] = torch.empty(shape, dtype=next(dtypes, None), device="meta")
        self._pieces[key] = (state, entry)

    def read_into(self, targets: Mapping[str, torch.Tensor | FlatShard]) -> None:
        for key, target in targets.items():
            values, start = (target.values, target.start) if isinstance(target, FlatShard) else (target, 0)
            if key in self._pieces:
                state, entry = self._pieces[key]
                state.copy_to(values, start, entry)
            else:
                values.data.copy_(self.tensors[key])

    def _read(self, name: str) -> Record:
        try:
            with torch.serialization.safe_globals(_PLAIN_CLASSES):
                file = self._save.local_file(name)
                record: Record = torch.load(file, map_location="cpu", weights_only=not self._save.trusted, mmap=True)
        except pickle.UnpicklingError as error:
            raise distcore.DistcoreError(
                f"{name} holds more than plain data, and reading that could run any code; "
                "pass trusted=True to load() if you trust whoever wrote it"
            ) from error
        return record

    def _read_groups(self, summaries: Sequence[Record]) -> None:
        by_stage = [summary["members"] for summary in summaries]
        united = [list(itertools.chain(*shares)) for shares in zip(*by_stage, strict=True)]
        members = summaries[0].get("all_members") or united
        self._members = [set(map(_plain_name, names)) for names in members]
        self._settings = [
            {key: value for key, value in group.items() if key != "param_names"} for group in summaries[0]["groups"]
        ]
        if len(self._settings) < len(members):
            kept = iter(self._settings)
            self._settings = [next(kept) if names else {} for names in members]

    def _read_stage(self, stage: int, summary: Record) -> None:
        ranks = range(self._ranks)
        prefixes = [f"zero_pp_rank_{rank}_" for rank in ranks] if self._zero_stage == 3 else [""]
        models = [self._read(f"{_TAG}/{prefix}mp_rank_{stage:02d}_model_states.pt") for prefix in prefixes]
        if self._stages > 1:
            layer = self._read(f"{_TAG}/layer_{stage:02d}-model_states.pt")
            keys = {key: f"{stage}.{key}" for key in layer if f"{stage}.{key}" in self._aliases}
            self._add_entries((self._aliases[alias], layer[key]) for key, alias in keys.items())
        else:
            self._add_entries(models[0]["module"].items())
        if self._zero_stage == 3:
            self._add_frozen_shards(models)
        groups = [list(map(_plain_name, names)) for names in summary["members"] if names or self._stages > 1]
        wrapper = models[0]["optimizer"]
        if self._version == 1 and wrapper and "param_groups" not in wrapper:  # in half precision, it dropped the frozen
            trainable = {name for name, value in self._state.items() if getattr(value, "requires_grad", False)}
            groups = [[name for name in names if name in trainable] for names in groups]
        if models[0]["param_shapes"]:  # ZeRO may have reordered or divided the groups
            groups = [[_plain_name(self._aliases.get(key, key)) for key in keys] for keys in models[0]["param_shapes"]]
        if not wrapper or "single_partition_of_fp32_groups" in wrapper:
            names = [f"zero_pp_rank_{rank}_mp_rank_{stage:02d}_optim_states.pt" for rank in ranks]
            prefix = "bf16_" if self._save.has(f"{_TAG}/bf16_{names[0]}") else ""
            partitions = [self._read(f"{_TAG}/{prefix}{name}")["optimizer_state_dict"] for name in names]
            self._add_flat(groups, partitions)
            wrapper = partitions[0]
        elif "fp32_groups_flat" in wrapper:
            self._add_flat(groups, [wrapper])
        else:
            self._add_whole(groups, wrapper)
        self.progress = _progress(wrapper | models[0])

    def _add_frozen_shards(self, models: Sequence[Record]) -> None:
        for rank, model in enumerate(models):
            for name, shard in model["frozen_param_fragments"].items():
                piece = next(shard_slices([self._size(_plain_name(name))], rank, self._ranks))
                self._parameters[_plain_name(name)].add(piece, shard, {})

    def _size(self, name: str) -> int:
        return math.prod(self._shapes.get(name, [0]))  # a pipeline's placeholder is not among them

    def _add_entries(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Take a module's ``state_dict``, in which at stage 3 the parameters are empty."""
        for key, value in entries:
            name = _plain_name(key)
            if name not in self._shapes:
                self._buffers[name] = value
            elif value.numel():
                self._parameters[name].pieces = {0: {WEIGHTS: value.reshape(-1)}}

    def _forget_rounded(self, name: str) -> None:
        """Master weights take the place of the module's, and of those of a pipeline's earlier stage."""
        self._parameters[name] = ParameterState()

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
                    self._parameters[name].add(piece, master, state)
                firsts[index] += len(master)

    def _add_whole(self, groups: Sequence[Sequence[str]], wrapper: Record) -> None:
        for index, states in enumerate(_states(wrapper.get("optimizer_state_dict", wrapper))):
            for place, (name, state) in enumerate(zip(groups[index], states, strict=False)):
                if "fp32_groups" in wrapper:
                    weights = wrapper["fp32_groups"][index][place]
                elif state:
                    weights = self._parameters[name].pieces[0][WEIGHTS].view(self._shapes[name])
                else:
                    continue
                self._forget_rounded(name)
                self._parameters[name].add(Slice(0, 0, weights.numel()), weights, state)


def _plain_name(name: str) -> str:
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
