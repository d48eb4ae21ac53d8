"""The parts of a tensor that one rank holds, whatever has split it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch

from distcore_torch.dtensors import Region, is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor

Shape = tuple[int, ...]
_BOXES: weakref.WeakKeyDictionary[DeviceMesh, dict[object, Box]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class FlatShard:
    """A run of a tensor's elements in row-major order, as ZeRO keeps. It may begin and end anywhere, or be empty."""

    #: The elements, in one dimension.
    values: torch.Tensor
    #: The position of the first of them in the whole tensor.
    start: int
    #: The shape of the whole tensor.
    shape: Sequence[int]

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype


#: A whole tensor, a DTensor or a FlatShard.
Sharded = torch.Tensor | FlatShard


class Box(NamedTuple):
    """A block of a whole tensor."""

    offsets: Shape
    sizes: Shape

    @property
    def region(self) -> Region:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    def overlap(self, other: Box) -> Box | None:
        if self == other:
            return self
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(own.stop, others.stop) for own, others in zip(self.region, other.region, strict=True))
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if min(sizes) > 0 else None

    def within(self, outer: Box) -> Box:
        """The same block, counted from the corner of ``outer``."""
        return Box(tuple(own - start for own, start in zip(self.offsets, outer.offsets, strict=True)), self.sizes)


def is_sharded(value: object) -> TypeGuard[Sharded]:
    return isinstance(value, torch.Tensor | FlatShard)


def chunks_of(value: Sharded) -> dict[Box, torch.Tensor]:
    """The blocks that this rank holds, as views that share the value's memory. None of them is empty."""
    if isinstance(value, FlatShard):
        return _cut(value)
    with torch.no_grad():
        values = local(value).detach()
    if not values.numel():
        return {}
    if is_dtensor(value):
        return {_box_of(value): values}
    return {Box((0,) * values.ndim, tuple(values.shape)): values}


def _box_of(tensor: DTensor) -> Box:
    """Working it out takes torch a tenth of a millisecond, and most of a model's tensors are split alike."""
    known = _BOXES.setdefault(tensor.device_mesh, {})
    key = (tensor.shape, tensor.placements)
    if key not in known:
        (chunk,) = tensor.__create_chunk_list__()  # how a DTensor describes itself to torch.distributed.checkpoint
        known[key] = Box(tuple(chunk.offsets), tuple(chunk.sizes))
    return known[key]


def _cut(shard: FlatShard) -> dict[Box, torch.Tensor]:
    values = shard.values.detach()
    boxes = list(_boxes_of_run(shard.start, shard.start + values.numel(), tuple(shard.shape)))
    parts = values.split([math.prod(box.sizes) for box in boxes]) if boxes else ()
    return {box: part.view(box.sizes) for box, part in zip(boxes, parts, strict=True)}


def _boxes_of_run(start: int, stop: int, shape: Shape) -> Iterator[Box]:
    """The rest of a row, then whole rows, then the beginning of a row; and so within each of those two rows."""
    if not shape and start < stop:
        yield Box((), ())
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = 0 if column else (stop - start) // row_size
        if whole_rows:
            yield Box((row, *(0 for _ in shape[1:])), (whole_rows, *shape[1:]))
            start += whole_rows * row_size
        else:
            end = min(stop - row * row_size, row_size)
            for inner in _boxes_of_run(column, end, shape[1:]):
                yield Box((row, *inner.offsets), (1, *inner.sizes))
            start = row * row_size + end


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory as bytes in one dimension, which is a view if the tensor is contiguous."""
    flat = tensor.contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride
