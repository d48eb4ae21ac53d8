"""What a backend on PyTorch saves: everything under the names of the model's parameters, which suit every layout."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

#: The file that holds whatever is not a tensor, beside those of torch's distributed checkpoint.
VALUES = "values.pickle"


@dataclass
class OptimizerState:
    """What one rank has of one optimizer."""

    #: Each parameter group's settings, such as ``lr``.
    groups: Sequence[Mapping[str, Any]]
    #: The names of each group's parameters. They are united over the ranks.
    members: Sequence[Collection[str]]
    #: For each parameter's name, its entries, such as ``exp_avg``: tensors, FlatShards or plain values.
    state: Mapping[str, Mapping[str, Any]]
    #: Whatever else its ``state_dict()`` holds. Every rank must then have the same parameters in this optimizer.
    own: Mapping[Any, Any] = field(default_factory=dict)


@dataclass
class TrainingState:
    """What one rank has to save. Ranks may have the same values, different ones, or different parts of one."""

    #: Entries of the model's ``state_dict()``, with a tied parameter under its first name only.
    weights: Mapping[str, Any]
    optimizers: Sequence[OptimizerState] = ()
    #: The rest is taken from the main rank. This is what ``LossScale.state`` returns.
    loss_scale: tuple[float, int] | None = None
    #: Plain values that only the same backend reads.
    private: Mapping[str, Any] = field(default_factory=dict)


def optimizer_prefix(index: int) -> str:
    """How the keys of an optimizer's tensors begin, as the model's do with ``model/``."""
    return f"optimizer-{index}/" if index else "optimizer/"


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name in the model's state, in order, the first name of the same tensor."""
    first: dict[object, str] = {}
    state = model.state_dict(keep_vars=True)
    return {name: first.setdefault(_identity(name, value), name) for name, value in state.items()}


def _identity(name: str, value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return name
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    if is_plain and value.numel() and value.data_ptr():  # two parameters may share their data
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return id(value)
