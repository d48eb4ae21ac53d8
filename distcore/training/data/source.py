"""What the reader needs of a dataset, whether it is indexed or a stream."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching.division import Division
from distcore.training.batching.items import Item
from distcore.training.batching.position import Entry, Position
from distcore.training.batching.splitting import emptied
from distcore.training.data.open_stream import OpenStream
from distcore.training.data.request import Request
from distcore.training.randomness import Seeds


@dataclass
class Memory:
    """What has been learnt about one dataset or sampler object."""

    identity: Mapping[str, Any] | None = None
    #: A stream's pickled state from before it was first read.
    first_state: bytes | None = None
    #: Whether a stream was left before its end, so that its own state is not that of an epoch's start.
    is_part_read: bool = False
    #: The pass over a stream that cannot start again, by whether it collates whole shares.
    only_pass: dict[bool, OpenStream] = field(default_factory=dict)
    #: The last epoch for which a sampler has drawn, and what it drew.
    drawn: tuple[int, Sequence[int]] | None = None


class Memories:
    """A ``Memory`` for each object, for as long as that lives. Datasets need not be hashable."""

    def __init__(self) -> None:
        self._by_id: dict[int, Memory] = {}

    def of(self, owner: object) -> Memory:
        if id(owner) not in self._by_id:
            try:
                weakref.finalize(owner, self._by_id.pop, id(owner), None)
            except TypeError:  # a list has no weak references
                return Memory()
            self._by_id[id(owner)] = Memory()
        return self._by_id[id(owner)]


class Source(ABC):
    """One call's view of a dataset. Every method is a collective."""

    #: The name under which its position is stored, unless other data has that name already.
    name: str

    def __init__(
        self, backend: AnyBackend, request: Request, division: Division, seeds: Seeds, memories: Memories, whole: bool
    ) -> None:
        self._backend = backend
        self._strategy = backend.strategy
        self._request = request
        self._division = division
        self._seeds = seeds
        self._memories = memories
        #: Whether to collate each rank's share as one batch, as against each micro-batch by itself.
        self._wants_whole = whole

    @abstractmethod
    def recognise(self, entries: Mapping[str, Entry]) -> str | None:
        """The name of the entry that is about this data, if one is."""

    @abstractmethod
    def identity(self) -> Mapping[str, Any] | None:
        """What ``recognise`` will know it by. A stream has one only once it has been read."""

    @abstractmethod
    def read(self, start: Position, end_epoch: int, name: str, other_world: int | None = None) -> Iterator[Item]:
        """The batches from ``start``. ``name`` is the entry's, and ``other_world`` the data ranks that saved it."""

    def count(self, start: Position, end_epoch: int) -> int | None:
        """The number of batches that ``read`` will give, if that is known."""
        return None

    def grown_from(self, entries: Mapping[str, Entry]) -> tuple[str, Position] | None:
        """The entry for a shorter dataset that this one begins with, and its position in this one."""
        return None

    def from_the_start(self) -> AbstractContextManager[None]:
        """A block in which to read the data whole, though training may be in the middle of it."""
        return nullcontext()

    def _is_true_everywhere(self, fact: bool) -> bool:
        return not self._strategy.sum_over_ranks([float(not fact)])[0]

    def _received(self, batches: list[Any], forms: list[Any]) -> tuple[list[Any], list[Any]]:
        """Leave out what the collate function has turned into None, and empty a batch that only stands in for none.

        That is done here, since some loaders' workers cannot send a tensor with no rows.
        """
        if len(batches) == 1 and batches[0] is not None and forms[0].rows:
            return batches, forms
        kept = [index for index, batch in enumerate(batches) if batch is not None]
        if batches and not kept and self._division.data_ranks > 1:
            raise DistcoreError(
                "collate_fn returned None for all of one rank's samples in a step, and the other ranks cannot skip "
                "that step with it; have the dataset return another sample in place of one that it cannot read"
            )
        received = [batches[index] if forms[index].rows else emptied(batches[index], 1) for index in kept]
        return received, [forms[index] for index in kept]


def has_name(stored: str, name: str) -> bool:
    """Whether ``stored`` is ``name``, or a numbered form of it."""
    return stored.partition(" (number ")[0] == name
