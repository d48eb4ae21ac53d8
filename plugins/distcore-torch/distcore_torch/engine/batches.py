"""Batches as nested tensors, and their micro-batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

import distcore


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with ``function`` applied to each tensor, and to each list of strings, which is collated text."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        items = {key: map_leaves(function, inner) for key, inner in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)
        mapping.update(items)
        return mapping
    if isinstance(value, list | tuple):
        if value and not hasattr(value, "_fields") and all(isinstance(inner, str) for inner in value):
            return function(value)
        parts = [map_leaves(function, inner) for inner in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_leaves(function, getattr(value, name)) for name in names})
    return value


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """The arguments of one call of the loss function."""

    values: tuple[Any, ...]
    rows: int
    #: Sharded layers wait for every rank in every pass, so a rank that is short of data runs one that does not count.
    is_filler: bool = False
    #: Tells it from the others without keeping its tensors alive.
    key: object = dataclasses.field(default_factory=object)

    @classmethod
    def whole(cls, values: tuple[Any, ...]) -> MicroBatch:
        rows = next((len(tensor) for tensor in tensors_in(values) if tensor.ndim), None)
        if rows is None:
            raise distcore.DistcoreError("the batch holds no tensor; pass tensors whose first dimension is the sample")
        return cls(values, rows)

    def filler(self) -> MicroBatch:
        return dataclasses.replace(self, is_filler=True)

    def portable(self) -> MicroBatch:
        """A copy to send to another rank, without the rest of the batch that it is a view of."""
        return MicroBatch(map_tensors(lambda tensor: tensor.to("cpu", copy=True), self.values), self.rows)

    def split(self, count: int) -> list[MicroBatch]:
        """At most ``count`` parts, none empty, that differ by one row at most."""
        count = min(count, self.rows)
        if count <= 1:
            return [self] * count
        sizes = {len(tensor) for tensor in tensors_in(self.values) if tensor.ndim}
        if len(sizes) > 1:
            raise distcore.DistcoreError(
                f"the batch cannot be split into {count} micro-batches, since its tensors have {sorted(sizes)} rows; "
                "make the sample the first dimension of each, and let the loss function hold any constant"
            )
        size, extra = divmod(self.rows, count)
        edges = [index * size + min(index, extra) for index in range(count + 1)]
        return [self._part(edges[index], edges[index + 1]) for index in range(count)]

    def _part(self, start: int, stop: int) -> MicroBatch:
        def cut(leaf: Any) -> Any:
            return leaf[start:stop] if getattr(leaf, "ndim", 1) and len(leaf) == self.rows else leaf

        return MicroBatch(tuple(map_leaves(cut, value) for value in self.values), stop - start)

    def on(self, device: Any) -> tuple[Any, ...]:
        if device.type == "cpu" and all(tensor.is_cpu for tensor in tensors_in(self.values)):
            return self.values
        values: tuple[Any, ...] = map_tensors(lambda t: t.to(device, non_blocking=device.type != "cpu"), self.values)
        return values
