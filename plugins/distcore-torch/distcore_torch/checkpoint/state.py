"""Model and optimizer as one flat state for torch's distributed checkpoint, under names that suit every layout."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorStorageMetadata

import distcore
from distcore_torch.checkpoint import groups
from distcore_torch.checkpoint.groups import Names
from distcore_torch.checkpoint.writing import translating_errors
from distcore_torch.dtensors import is_dtensor

TorchEngine = distcore.Backend[nn.Module, torch.optim.Optimizer, torch.Tensor]


def flatten(engine: TorchEngine, weights: Mapping[str, object], names: Names, loop: object) -> dict[str, object]:
    """``weights`` are this rank's entries of the model's state, and ``loop`` is any value that all ranks share."""
    state = {f"model/{name}": value for name, value in weights.items()} | {"loop": loop}
    if (optimizer := engine.optimizer) is not None:
        for parameter, moments in cast("Mapping[nn.Parameter, Mapping[str, Any]]", optimizer.state).items():
            for key, value in moments.items():
                is_factored = is_dtensor(value) and value.shape != parameter.shape
                state[f"{'factored' if is_factored else 'optimizer'}/{names[parameter]}/{key}"] = value
        state["groups"] = [groups.settings(group) for group in optimizer.param_groups]
        state["members"] = groups.members(engine.strategy, optimizer, names)
    return {key: _stored(value) for key, value in state.items()}


def load(
    engine: TorchEngine,
    folder: Path,
    shapes: Mapping[str, torch.Size | None],
    weights: Mapping[str, object],
    names: Names,
) -> tuple[dict[str, object], Any, list[int]]:
    """Fill the tensors in place.

    Return the model's entries that are not tensors, ``loop``, and the saved index of each parameter group.
    """
    optimizer = engine.optimizer
    action = f"load {folder}"
    own = {names[each]: each for group in (optimizer.param_groups if optimizer else ()) for each in group["params"]}
    members = groups.members(engine.strategy, optimizer, names) if optimizer else []
    with engine.together(action):
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        state = _empty_optimizer_state(entries, own) if optimizer else {}
        saved_names = _saved_names(shapes, entries)
    outline = _read(folder, {key: b"" for key in ("groups", "members", "loop") if key in entries})
    with engine.together(action):
        order = _match_groups(optimizer, members, outline) if optimizer else []
    state = _read(folder, state | {saved_names[name]: _stored(value) for name, value in weights.items()})
    with engine.together(action):
        if optimizer:
            _restore_optimizer(optimizer, list(own), state, [outline["groups"][index] for index in order])
    return {name: state[saved_names[name]] for name in weights if shapes[name] is None}, outline["loop"], order


def _stored(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) else pickle.dumps(value)


def _read(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    with translating_errors(f"load {folder}"):
        dcp.load(state, checkpoint_id=folder)
    return {key: value if torch.is_tensor(value) else pickle.loads(value) for key, value in state.items()}


def _plain(name: str) -> str:
    """Version 1 stored a compiled model under the names of ``torch.compile``'s wrapper."""
    return name.replace("_orig_mod.", "")


def _saved_names(shapes: Mapping[str, torch.Size | None], entries: Mapping[str, STORAGE_TYPES]) -> dict[str, str]:
    """For each entry of the model, its key in the checkpoint. Refuses a checkpoint of another model."""
    keys = {_plain(key.removeprefix("model/")): key for key in entries if key.startswith("model/")}
    wanted = {_plain(name): shape for name, shape in shapes.items()}
    for name in (*wanted, *keys):
        if name not in keys or name not in wanted:
            raise distcore.DistcoreError(f"only {'it' if name in keys else 'the model'} has {name}")
        if (saved := getattr(entries[keys[name]], "size", None)) != wanted[name]:
            raise distcore.DistcoreError(
                f"{name} has the shape {list(saved or ())} in it, and {list(wanted[name] or ())} in the model"
            )
    return {name: keys[_plain(name)] for name in shapes}


def _empty_optimizer_state(
    entries: Mapping[str, STORAGE_TYPES], parameters: Mapping[str, torch.Tensor]
) -> dict[str, object]:
    state: dict[str, object] = {}
    parameters = {_plain(name): parameter for name, parameter in parameters.items()}
    for key, entry in entries.items():
        kind, _, name = _plain(key).rpartition("/")[0].partition("/")
        if kind == "factored":
            raise distcore.DistcoreError(f"{key} is sharded unlike its parameter; train this optimizer under DDP")
        if kind == "optimizer" and name in parameters:
            state[key] = _empty_entry(entry, parameters[name])
    return state


def _empty_entry(entry: STORAGE_TYPES, parameter: torch.Tensor) -> torch.Tensor | bytes:
    if not isinstance(entry, TensorStorageMetadata):
        return b""
    if entry.size and entry.size == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.properties.dtype)
    if entry.size and is_dtensor(parameter):
        raise distcore.DistcoreError("this optimizer's state cannot be sharded like its parameters; resume under DDP")
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _match_groups(optimizer: torch.optim.Optimizer, members: Sequence[set[str]], saved: Mapping[str, Any]) -> list[int]:
    if len(saved["groups"]) != len(members):
        raise distcore.DistcoreError(
            f"its optimizer has {len(saved['groups'])} groups, and this one {len(members)}; "
            "add the same parameter groups before load()"
        )
    if "members" in saved:
        return groups.match_by_members(members, saved["members"])
    return groups.match_by_settings(optimizer.param_groups, saved["groups"])


def _restore_optimizer(
    optimizer: torch.optim.Optimizer, names: Sequence[str], state: Mapping[str, Any], settings: Sequence[dict[str, Any]]
) -> None:
    numbers = {_plain(name): number for number, name in enumerate(names)}
    moments: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        if key.startswith("optimizer/"):
            name, _, moment = _plain(key).removeprefix("optimizer/").rpartition("/")
            moments.setdefault(numbers[name], {})[moment] = value
    current = optimizer.state_dict()["param_groups"]
    param_groups = [group | saved for group, saved in zip(current, settings, strict=True)]
    optimizer.load_state_dict({"state": moments, "param_groups": param_groups})
