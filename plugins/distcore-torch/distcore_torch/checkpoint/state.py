"""Model and optimizer in torch's distributed checkpoint, under names that do not depend on the layout."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import distcore
from distcore_torch.dtensors import is_spread
from distcore_torch.together import together


def save(folder: Path, weights: Mapping[str, Any], optimizer: Any, names: Mapping[Any, str], loop: Any) -> None:
    """``weights`` are this rank's entries of the model's state, and ``names`` gives each parameter's."""
    state = {f"model/{name}": value for name, value in weights.items()}
    for parameter, moments in optimizer.state.items():
        for key, value in moments.items():
            is_odd = is_spread(value) and value.shape != parameter.shape
            state[f"{'factored' if is_odd else 'optimizer'}/{names[parameter]}/{key}"] = value
    state["groups"] = [_settings(group) for group in optimizer.param_groups]
    state["loop"] = loop
    with _translating(f"save {folder}"):
        dcp.save({key: _stored(value) for key, value in state.items()}, checkpoint_id=folder)


def load(
    strategy: distcore.Strategy,
    folder: Path,
    shapes: Mapping[str, Any],
    weights: Mapping[str, Any],
    optimizer: Any,
    names: Mapping[Any, str],
) -> tuple[dict[str, Any], Any]:
    """Fill the tensors in place; give the model's entries that are no tensors, and ``loop``."""
    own = {names[parameter]: parameter for group in optimizer.param_groups for parameter in group["params"]}
    state = {f"model/{name}": _stored(value) for name, value in weights.items()} | {"groups": b"", "loop": b""}
    with together(strategy, f"load {folder}"):
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        _require_same_model(shapes, entries)
        for key, entry in entries.items():
            kind, _, name = key.rpartition("/")[0].partition("/")
            if kind == "factored":
                raise distcore.DistcoreError(f"{key} is sharded unlike its parameter; train this optimizer under DDP")
            if kind == "optimizer" and name in own:
                state[key] = _room_for(entry, own[name])
    with _translating(f"load {folder}"):
        dcp.load(state, checkpoint_id=folder)
    state = {key: value if torch.is_tensor(value) else pickle.loads(value) for key, value in state.items()}
    with together(strategy, f"load {folder}"):
        _restore_optimizer(optimizer, list(own), state)
    return {name: state[f"model/{name}"] for name in weights if shapes[name] is None}, state["loop"]


def _stored(value: Any) -> Any:
    return value.detach() if torch.is_tensor(value) else pickle.dumps(value)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _require_same_model(shapes: Mapping[str, Any], entries: Mapping[str, Any]) -> None:
    saved = {key[6:]: getattr(entry, "size", None) for key, entry in entries.items() if key.startswith("model/")}
    for name in (*shapes, *saved):
        if name not in saved or name not in shapes:
            raise distcore.DistcoreError(f"only {'it' if name in saved else 'the model'} has {name}")
        if saved[name] != shapes[name]:
            there, here = (list(each[name] or ()) for each in (saved, shapes))
            raise distcore.DistcoreError(f"{name} has the shape {there} in it, and {here} in the model")


def _room_for(entry: Any, parameter: Any) -> Any:
    if not hasattr(entry, "size"):
        return b""
    if entry.size and entry.size == parameter.shape:
        return torch.empty_like(parameter, dtype=entry.properties.dtype)
    if entry.size and is_spread(parameter):
        raise distcore.DistcoreError("this optimizer's state cannot be sharded like its parameters; resume under DDP")
    return torch.empty(entry.size, dtype=entry.properties.dtype)


def _restore_optimizer(optimizer: Any, names: list[str], state: Mapping[str, Any]) -> None:
    groups, numbers = optimizer.state_dict()["param_groups"], {name: number for number, name in enumerate(names)}
    if len(groups) != len(state["groups"]):
        raise distcore.DistcoreError(f"its optimizer has {len(state['groups'])} groups, and this one {len(groups)}")
    moments: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        if key.startswith("optimizer/"):
            name, _, moment = key.removeprefix("optimizer/").rpartition("/")
            moments.setdefault(numbers[name], {})[moment] = value
    groups = [group | saved for group, saved in zip(groups, state["groups"], strict=True)]
    optimizer.load_state_dict({"state": moments, "param_groups": groups})


@contextmanager
def _translating(action: str) -> Iterator[None]:
    """torch raises this on every rank, but as no Exception."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise distcore.DistcoreError(f"cannot {action} on rank {rank}: {type(cause).__name__}: {cause}") from error
