"""Copy an optimizer of any class, with other tensors in the place of its parameters.

Calling the class again would lose whatever its constructor keeps outside ``defaults``. ``copy.deepcopy`` loses that
too, and copies the model's parameters.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

#: For state that a constructor has made, such as Adagrad's sums. Any value serves, if each copy gets the same.
_INITIAL_STATE = 0.1


def copy_with(optimizer: Optimizer, replacements: Mapping[torch.Tensor, torch.Tensor]) -> Optimizer:
    """Return a copy that holds the replacements, and none of the optimizer's own parameters."""
    copied: Optimizer = _Copier(optimizer, replacements).copy(optimizer)
    for group, original in zip(copied.param_groups, optimizer.param_groups, strict=True):
        if "param_names" in group:
            named = zip(original["param_names"], original["params"], strict=True)
            group["param_names"] = [name for name, parameter in named if parameter in replacements]
    return copied


class _Copier:
    """Copies tensors, containers and whatever has a ``step``, such as a wrapped optimizer. The rest is shared."""

    def __init__(self, optimizer: Optimizer, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
        self._replacements = replacements
        self._parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        self._copies: dict[int, Any] = {id(old): new for old, new in replacements.items()}

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if isinstance(value, dict):
            return self._copy_dict(value)
        if type(value) in (list, tuple, set):
            self._copies[id(value)] = type(value)(self.copy(item) for item in value if not self._is_left_out(item))
            return self._copies[id(value)]
        if isinstance(value, MethodType) and id(value.__self__) in self._copies:
            return MethodType(value.__func__, self._copies[id(value.__self__)])
        if hasattr(type(value), "step") and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
            return self._copy_object(value)
        return value

    def _is_left_out(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value in self._parameters and value not in self._replacements

    def _copy_dict(self, original: dict[Any, Any]) -> dict[Any, Any]:
        copied = copy.copy(original)
        self._copies[id(original)] = copied
        copied.clear()
        for key, value in original.items():
            if self._is_left_out(key) or self._is_left_out(value):
                continue
            if isinstance(key, torch.Tensor) and key in self._replacements:
                self._replace_state(key, value)
            copied[self.copy(key)] = self.copy(value)
        return copied

    def _replace_state(self, parameter: torch.Tensor, state: object) -> None:
        held = state.values() if isinstance(state, dict) else [state]
        for value in held:
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                self._copies[id(value)] = torch.full_like(self._replacements[parameter], _INITIAL_STATE)

    def _copy_object(self, original: object) -> object:
        kind = type(original)
        if hasattr(kind, "__del__"):  # it would free what the original still uses, such as a kernel's state
            kind = type(kind.__name__, (kind,), {"__del__": lambda self: None})
        copied = object.__new__(kind)
        self._copies[id(original)] = copied
        for name, value in vars(original).items():
            if name.endswith("_hooks") and isinstance(value, dict):  # the script's own must not hear of a trial
                vars(copied)[name] = type(value)()
            elif not (callable(value) and hasattr(kind, name)):  # a scheduler's wrapper of step() steps the original
                vars(copied)[name] = self.copy(value)
        return copied
