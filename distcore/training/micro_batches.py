"""Batches as nested tensors, and their micro-batches."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from distcore.errors import DistcoreError

IsTensor = Callable[[object], bool]


def map_leaves(function: Callable[[Any], object], value: Any, is_tensor: IsTensor) -> Any:
    """``value`` with ``function`` applied to each tensor, and to each list of strings, which is collated text."""
    if is_tensor(value):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_leaves(function, inner, is_tensor) for key, inner in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)
        for key, item in items.items():  # some libraries' model outputs are mappings that forbid update()
            mapping[key] = item
        return mapping
    if isinstance(value, list | tuple):
        if value and not hasattr(value, "_fields") and all(isinstance(inner, str) for inner in value):
            return function(value)
        parts = [map_leaves(function, inner, is_tensor) for inner in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        changes = {name: map_leaves(function, getattr(value, name), is_tensor) for name in names}
        return dataclasses.replace(value, **changes)
    return value


def map_tensors(function: Callable[[Any], object], value: Any, is_tensor: IsTensor) -> Any:
    return map_leaves(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, value, is_tensor)


def tensors_in(value: object, is_tensor: IsTensor) -> list[Any]:
    """In the order in which ``map_tensors`` visits them. It runs several times in each step, so it copies nothing."""
    if is_tensor(value):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    inner_values = value if isinstance(value, list | tuple) else ()
    return [tensor for inner in inner_values for tensor in tensors_in(inner, is_tensor)]


def count_rows(batch: object, is_tensor: IsTensor) -> int:
    """The number of samples, which is the first dimension of the first tensor that has one."""
    for tensor in tensors_in(batch, is_tensor):
        if tensor.ndim:
            return int(tensor.shape[0])
    raise DistcoreError("the batch holds no tensor; pass tensors whose first dimension is the sample")


def take_rows(batch: Any, rows: slice, total: int, is_tensor: IsTensor) -> Any:
    """Some of the ``total`` samples of a batch. Whatever does not have that many rows is kept whole."""

    def cut(leaf: Any) -> object:
        return leaf[rows] if getattr(leaf, "ndim", 1) and len(leaf) == total else leaf

    return map_leaves(cut, batch, is_tensor)


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """The arguments of one call of the loss function."""

    #: The arguments that follow the model, on whichever device the script passed them.
    values: tuple[Any, ...]
    #: The number of samples.
    rows: int
    #: Sharded layers wait for every rank in every pass, so a rank that is short of data runs one that does not count.
    is_filler: bool = False
    #: Identifies the micro-batch without keeping its tensors alive.
    key: object = dataclasses.field(default_factory=object)

    def filler(self) -> MicroBatch:
        """The same values, for a pass that does not count."""
        return dataclasses.replace(self, is_filler=True)


def split(whole: MicroBatch, count: int, is_tensor: IsTensor) -> list[MicroBatch]:
    """At most ``count`` parts, none empty, that differ by one row at most."""
    count = min(count, whole.rows)
    if count <= 1:
        return [whole] * count
    sizes = {int(tensor.shape[0]) for tensor in tensors_in(whole.values, is_tensor) if tensor.ndim}
    if len(sizes) > 1:
        raise DistcoreError(
            f"the batch cannot be split into {count} micro-batches, since its tensors have {sorted(sizes)} rows; "
            "make the sample the first dimension of each, and let the loss function hold any constant"
        )
    size, extra = divmod(whole.rows, count)
    edges = [index * size + min(index, extra) for index in range(count + 1)]
    return [
        MicroBatch(
            tuple(take_rows(value, slice(start, stop), whole.rows, is_tensor) for value in whole.values), stop - start
        )
        for start, stop in itertools.pairwise(edges)
    ]
