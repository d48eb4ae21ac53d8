"""Take a torch optimizer's state out through its own ``state_dict()``, and put a saved one back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import distcore
from distcore_torch.checkpoint import groups
from distcore_torch.checkpoint.chunks import Sharded
from distcore_torch.checkpoint.saved import SavedState, plain_name
from distcore_torch.checkpoint.state import OptimizerState
from distcore_torch.dtensors import is_dtensor

#: The name of each of the model's parameters.
Names = Mapping[nn.Parameter, str]
#: In what an optimizer keeps beside its parameters' state, a dict with this key stands for a tensor.
_TENSOR = "distcore.tensor"


def members_of(optimizer: torch.optim.Optimizer, names: Names) -> list[list[str]]:
    """The names of the parameters that each group has on this rank."""
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def capture(optimizer: torch.optim.Optimizer, names: Names) -> OptimizerState:
    own = dict(optimizer.state_dict())
    members = members_of(optimizer, names)
    name_of = _numbered(own, members)
    if name_of is None:
        return OptimizerState([groups.settings(group) for group in optimizer.param_groups], members, {}, own)
    settings = [groups.settings(group) for group in own.pop("param_groups")]
    state = own.pop("state")
    others = {key: value for key, value in state.items() if key not in name_of}
    if others:
        own["state"] = others
    return OptimizerState(settings, members, {name_of[key]: state[key] for key in state if key in name_of}, own)


def _numbered(state_dict: Mapping[str, Any], members: Sequence[Sequence[str]]) -> dict[Any, str] | None:
    """The name for each number by which ``state_dict`` knows a parameter; None if it is not laid out as torch's."""
    if "state" not in state_dict or "param_groups" not in state_dict:
        return None
    numbers = [group.get("params", ()) for group in state_dict["param_groups"]]
    if list(map(len, numbers)) != list(map(len, members)):
        return None
    return {
        key: name for keys, names in zip(numbers, members, strict=True) for key, name in zip(keys, names, strict=True)
    }


def take_tensors(own: object, prefix: str, parameters: Mapping[str, nn.Parameter], found: dict[str, Sharded]) -> Any:
    """A copy of ``OptimizerState.own`` with a marker for each tensor, which goes into ``found``."""
    by_layout = {_layout(parameter): name for name, parameter in parameters.items()}

    def mark(path: str, tensor: torch.Tensor) -> dict[str, object]:
        if is_dtensor(tensor) and _layout(tensor) not in by_layout:
            raise distcore.DistcoreError(f"{path} is sharded unlike any parameter; train this optimizer under DDP")
        found[path] = tensor
        return {_TENSOR: path, "like": by_layout.get(_layout(tensor)) if is_dtensor(tensor) else None}

    return _replace(own, prefix, torch.is_tensor, mark)


def _layout(tensor: torch.Tensor) -> object:
    return (tensor.shape, tensor.placements, tensor.device_mesh) if is_dtensor(tensor) else tensor.shape


def _replace(value: Any, path: str, is_leaf: Callable[[Any], bool], function: Callable[[str, Any], object]) -> Any:
    if is_leaf(value):
        return function(path, value)
    if isinstance(value, Mapping):
        return {key: _replace(inner, f"{path}/{key}", is_leaf, function) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace(inner, f"{path}/{place}", is_leaf, function) for place, inner in enumerate(value))
    return value


class Restoration:
    """One optimizer's saved state. Making it checks all that can be refused, and changes nothing."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Names,
        saved: SavedState,
        index: int,
        members_by_rank: Sequence[Sequence[Collection[str]]],
    ) -> None:
        self._optimizer = optimizer
        self._members = members_of(optimizer, names)
        self._parameters = {
            names[parameter]: parameter for group in optimizer.param_groups for parameter in group["params"]
        }
        self._saved = saved
        members = [set().union(*shares) for shares in zip(*members_by_rank, strict=True)]
        self._settings = saved.group_settings(index, members)
        entries = saved.optimizer_entries(index)
        #: The tensors to read: those of each parameter, and the optimizer's others by their keys.
        self.state = {
            name: {key: _empty(value, parameter) for key, value in entries[plain_name(name)].items()}
            for name, parameter in self._parameters.items()
            if plain_name(name) in entries
        }
        self.by_key: dict[str, Sharded] = {}
        own = saved.own_state(index)
        if own is not None and any(list(map(set, shares)) != members for shares in members_by_rank):
            raise distcore.DistcoreError(DIVIDED_OWN_STATE)
        self._own = _replace(own or {}, "", _is_marker, self._allocate)

    def _allocate(self, _: str, marker: Mapping[str, Any]) -> torch.Tensor:
        outline = self._saved.outline(marker[_TENSOR])
        alike = [parameter for parameter in self._parameters.values() if parameter.shape == outline.shape]
        if marker["like"] in self._parameters:
            alike = [self._parameters[marker["like"]]]
        if len(set(map(_layout, alike))) > 1:
            raise distcore.DistcoreError(
                f"it does not tell which parameter {marker[_TENSOR]} belongs to; resume in the layout that saved it"
            )
        tensor: torch.Tensor = _empty(outline, alike[0]) if alike else torch.empty_like(outline, device="cpu")
        self.by_key[marker[_TENSOR]] = tensor
        return tensor

    def apply(self) -> None:
        """Hand the optimizer what has been read."""
        current = self._optimizer.state_dict()
        name_of = _numbered(current, self._members)
        if name_of is None:
            self._optimizer.load_state_dict(self._own)
            for group, settings in zip(self._optimizer.param_groups, self._settings, strict=True):
                group.update(settings)
            return
        state = {key: self.state[name] for key, name in name_of.items() if name in self.state}
        state |= self._own.get("state", {})
        param_groups = [group | saved for group, saved in zip(current["param_groups"], self._settings, strict=True)]
        self._optimizer.load_state_dict(self._own | {"state": state, "param_groups": param_groups})


DIVIDED_OWN_STATE = (
    "the optimizer's state_dict() holds more than its parameters' state, which cannot be put together from ranks that "
    "update different parameters; train it under DDP or FSDP2, with no pipeline"
)


def _is_marker(value: object) -> bool:
    return isinstance(value, dict) and _TENSOR in value


def _empty(outline: Any, parameter: torch.Tensor) -> Any:
    """Memory for a saved tensor, which is split as its parameter is if it has that shape."""
    if not isinstance(outline, torch.Tensor):
        return outline
    if outline.ndim and outline.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=outline.dtype)
    if outline.ndim and is_dtensor(parameter):
        raise distcore.DistcoreError("this optimizer's state cannot be sharded like its parameters; resume under DDP")
    return torch.empty_like(outline, device="cpu")
