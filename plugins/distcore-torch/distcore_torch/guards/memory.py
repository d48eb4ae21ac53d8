"""Refuse parameters that are tied only by their memory, where a layout gives each its own."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

import distcore


def require_separate_memory(strategy: distcore.Strategy, model: nn.Module) -> None:
    """Raise on every rank if two of the main rank's parameters share an element. It is a collective."""
    names = strategy.broadcast(min(_overlaps_in(model), default=None))
    if names:
        raise distcore.ConfigError.of(
            "model",
            f"{names[0]} and {names[1]} are two parameters in the same memory, which this layout would train apart",
            "use one nn.Parameter in both places, and transpose or slice it in forward(); or clone one to untie them",
        )


def _overlaps_in(model: nn.Module) -> Iterator[tuple[str, str]]:
    named = [(name, parameter) for name, parameter in model.named_parameters() if _has_memory(parameter)]
    earlier: list[tuple[str, nn.Parameter]] = []
    for name, parameter in sorted(named, key=lambda entry: entry[1].data_ptr()):
        earlier = [(other_name, other) for other_name, other in earlier if _end_of(other) > parameter.data_ptr()]
        for other_name, other in earlier:
            if (other.requires_grad or parameter.requires_grad) and _share_an_element(other, parameter):
                yield other_name, name
        earlier.append((name, parameter))


def _has_memory(parameter: nn.Parameter) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and not parameter.is_meta and parameter.numel() > 0


def _end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _share_an_element(first: torch.Tensor, second: torch.Tensor) -> bool:
    """``second`` starts within ``first``, but the two may interleave, as the halves of a matrix's rows do."""
    if first.itemsize != second.itemsize:
        return True
    length = (max(_end_of(first), _end_of(second)) - first.data_ptr()) // first.itemsize
    is_in_first = torch.zeros(length, dtype=torch.bool, device="cpu")
    is_in_first.as_strided(first.shape, first.stride()).fill_(True)
    offset = (second.data_ptr() - first.data_ptr()) // first.itemsize
    return bool(is_in_first.as_strided(second.shape, second.stride(), offset).any())
