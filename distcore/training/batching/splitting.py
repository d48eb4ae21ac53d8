"""Count and split the samples of a batch that has been collated already."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distcore.errors import DistcoreError
from distcore.training.micro_batches import children_of, tensors_in, with_children


class Form(NamedTuple):
    """What the loader knows of a batch that it has collated."""

    #: The number of samples.
    rows: int
    #: Whether the first dimension of every array is the sample, so that it counts what a script has left of the batch.
    is_by_sample: bool = True
    #: The size of the first array, which stays the same if a script only rearranges it.
    elements: int = 0
    #: Whether it has lists with an array or more for each sample, as detection's batches do.
    has_sample_lists: bool = False
    #: False where cutting the batch does not give what collating fewer samples does.
    can_split: bool = True
    #: Whether the batch is one list with an entry for each sample, as against several arguments.
    is_list_of_samples: bool = False


class CannotSplit(DistcoreError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this batch cannot be split into micro-batches, since {reason}; use engine.train(), which collates each "
            "micro-batch by itself, or make the sample the first dimension of every tensor"
        )


def is_array(value: object) -> bool:
    """Whether it is any library's tensor, with one dimension or more."""
    return bool(getattr(value, "ndim", 0)) and hasattr(value, "shape")


def arrays_in(batch: object) -> list[Any]:
    return tensors_in(batch, is_array)


def leading_size(arrays: Sequence[Any]) -> int | None:
    """The first dimension, if all the arrays have the same."""
    sizes = {int(array.shape[0]) for array in arrays}
    return sizes.pop() if len(sizes) == 1 else None


def first_size(arrays: Sequence[Any]) -> int:
    return math.prod(arrays[0].shape) if arrays else 0


def count_rows(batch: object, form: Form | None = None, most: int | None = None) -> int:
    """The samples in a batch that a script has passed. ``form`` is that of the loader's batch that it came from."""
    if form is not None and not form.is_by_sample:
        return form.rows
    arrays = arrays_in(batch)
    if form is None:
        if not arrays:
            raise DistcoreError(
                "the batch holds no tensor, so its samples cannot be counted; read it with engine.train() or "
                "engine.batches(), or pass tensors whose first dimension is the sample"
            )
        return int(arrays[0].shape[0])
    rows = leading_size(arrays)
    if rows is None or rows == form.rows or rows > (most or rows) or first_size(arrays) == form.elements:
        return form.rows
    return rows


def edges_of(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where each of consecutive parts of these sizes starts and stops."""
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


def split(values: Sequence[Any], sizes: Sequence[int], form: Form | None = None) -> list[tuple[Any, ...]]:
    """Cut each of ``values`` into parts of these numbers of samples."""
    if len(sizes) <= 1:
        return [tuple(values)] * len(sizes)
    if form is not None and not form.can_split:
        raise CannotSplit("a part of it is not what collate_fn makes of that part's samples")
    cutter = _Cutter(sum(sizes), has_sample_lists=form is not None and form.has_sample_lists, is_strict=True)
    return [tuple(cutter.cut(value, slice(start, stop)) for value in values) for start, stop in edges_of(sizes)]


def emptied(batch: Any, rows: int) -> Any:
    """A batch of ``rows`` samples with none of them left, as far as it can be cut."""
    cutter = _Cutter(leading_size(arrays_in(batch)) or rows, has_sample_lists=False, is_strict=False)
    children = children_of(batch)
    if children is None:
        return cutter.cut(batch, slice(0, 0))
    return with_children(batch, [cutter.cut(child, slice(0, 0)) for child in children])


@dataclass(frozen=True)
class _Cutter:
    total: int
    has_sample_lists: bool
    #: Whether to refuse what may hold samples and cannot be cut. Otherwise it is kept whole.
    is_strict: bool

    def cut(self, value: Any, rows: slice) -> Any:
        if is_array(value):
            if value.shape[0] == self.total:
                return value[rows]
            if self.is_strict:
                raise CannotSplit(f"it has {self.total} samples and a tensor of the shape {tuple(value.shape)}")
            return value
        if self._has_entry_for_each_sample(value):
            return value[rows]
        children = children_of(value)
        if children is not None:
            return with_children(value, [self.cut(child, rows) for child in children])
        if self.is_strict and hasattr(value, "to") and not hasattr(value, "shape") and not hasattr(value, "forward"):
            raise CannotSplit(f"it holds a {type(value).__name__}")
        return value

    def _has_entry_for_each_sample(self, value: Any) -> bool:
        if not isinstance(value, list | tuple) or len(value) != self.total or hasattr(value, "_fields"):
            return False
        return self.has_sample_lists or leading_size(arrays_in(value)) != self.total
