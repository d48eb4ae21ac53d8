"""Find the values that a model holds beside its parameters and buffers, which no rank is sent."""

from __future__ import annotations

import functools
import itertools
import types
import zlib
from collections.abc import Iterable

import torch
from torch import nn

from distcore_torch.guards.weights import bytes_of

#: Random values differ from the start, and a closure may hold a whole dataset.
_MOST_VALUES = 4096


def checksums_of_constants(model: nn.Module) -> set[int]:
    """Of the tensors and numbers in the modules' attributes, and in the containers and closures that those hold."""
    checksums = set()
    seen = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    waiting: list[object] = [model]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
            start = value.detach().flatten()[:_MOST_VALUES].cpu().contiguous()
            checksums.add(zlib.crc32(bytes_of(start).numpy().data))
        elif isinstance(value, float) or _is_list_of_numbers(value):
            checksums.add(zlib.crc32(repr(value).encode()))
        else:
            waiting += itertools.islice(_held_by(value), _MOST_VALUES)
    return checksums


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)


def _held_by(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, nn.Module):
        return (*vars(value).values(), type(value).forward)  # a class inside the factory has closures too
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords)
    if isinstance(value, types.MethodType):
        return (value.__func__, value.__self__)
    if isinstance(value, types.FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]  # those that are not empty
        return (value.__defaults__, *(cell.cell_contents for cell in cells))
    return ()
