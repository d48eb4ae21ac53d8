"""Batches as nested tensors, and their micro-batches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

IsTensor = Callable[[object], bool]
_SEQUENCES = (list, tuple)
_PLAIN = (int, float, str, bytes, type(None))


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
    #: Its place among all the data ranks' micro-batches of the step, from which its random numbers follow.
    number: int = 0
    #: Whether it is known that some data rank has another number of real micro-batches than this one.
    is_unmatched: bool = False
    #: Whether it is known that no rank runs a filler in its place, or in another of the same step or batch.
    is_matched: bool = False

    def filler(self) -> MicroBatch:
        """The same values, for a pass that does not count."""
        return dataclasses.replace(self, is_filler=True)


def children_of(value: Any) -> list[Any] | tuple[Any, ...] | None:
    """What a tuple, list, mapping or dataclass holds; None for anything else."""
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    return None


def with_children(value: Any, children: list[Any]) -> Any:
    """A copy of such a container that holds ``children`` instead."""
    if isinstance(value, _SEQUENCES):
        return type(value)(*children) if hasattr(value, "_fields") else type(value)(children)
    if not isinstance(value, Mapping):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **dict(zip(names, children, strict=True)))
    items = dict(zip(value, children, strict=True))
    if type(value) is dict or not isinstance(value, MutableMapping):
        return items
    mapping = copy.copy(value)
    for key, item in items.items():  # some libraries' model outputs are mappings that forbid update()
        mapping[key] = item
    return mapping


def map_tensors(function: Callable[[Any], object], value: Any, is_tensor: IsTensor) -> Any:
    """A copy of a nest of containers, with ``function`` applied to each value that ``is_tensor``."""
    if is_tensor(value):
        return function(value)
    children = children_of(value)
    if children is None:
        return value
    return with_children(value, [map_tensors(function, child, is_tensor) for child in children])


def tensors_in(value: object, is_tensor: IsTensor) -> list[Any]:
    """In the order in which ``map_tensors`` visits them. It runs several times in each step, so it copies nothing."""
    if is_tensor(value):
        return [value]
    found = []
    for child in children_of(value) or ():
        found += tensors_in(child, is_tensor)
    return found
