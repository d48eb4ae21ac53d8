"""The random numbers with which a stream's samples are pulled.

A stream has several readers: the data ranks, and their loader workers. If it shuffles before it takes a reader's shard,
all must draw one unbroken sequence of numbers, or their shards overlap. If it adds noise to a sample, each should draw
its own. So each global generator is put to one use or the other, by how the stream's first samples draw from it:

- One that leaves the readers in different states has also been drawn for the others' samples, as by a shuffle buffer.
- One that the first sample draws from and the second does not has shuffled a block, such as a file or an epoch.

Those are *shared*. Any other is seeded anew for each batch of each reader.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from distcore.training.randomness import Remembered, Seeds

#: For each generator that a reader's first sample has drawn from, by its number, a digest of its state afterwards.
Opening = Mapping[int, int]


def differing_generators(openings: Sequence[Opening]) -> tuple[int, ...]:
    """The generators that these readers have left in different states."""
    drawn = sorted({number for opening in openings for number in opening})
    return tuple(number for number in drawn if len({opening.get(number) for opening in openings}) > 1)


class Drawing:
    """One reader's pass over a stream. Its methods leave the global generators changed."""

    def __init__(self, stream: Iterable[Any], seeds: Seeds, is_only_reader: bool) -> None:
        self._samples = _lazily(stream)
        self._seeds = seeds
        self._is_only_reader = is_only_reader
        self._held: list[Any] = []
        #: By its number, where each generator was after the first sample, and where each shared one has got to.
        self._opened: dict[int, Remembered] = {}
        self._shared: dict[int, Remembered] = {}
        #: The generators whose use the second sample is to show.
        self._unsettled: set[int] = set()

    @property
    def shares_numbers(self) -> bool:
        """Whether the stream's order may depend on a generator's state, which its ``state_dict()`` leaves out."""
        return bool(self._shared or self._unsettled)

    def open(self) -> Opening:
        """Pull the first sample, with the same numbers in every reader."""
        self._seeds.start("opening")
        opening = self._hold_next()
        if not self._is_only_reader:
            self._opened = self._remember(range(len(self._seeds.generators)))
            self._unsettled = set(opening)
        return opening

    def share(self, numbers: Collection[int]) -> None:
        """Name the generators that the readers' openings have left in different states."""
        self._shared = {number: state for number, state in self._opened.items() if number in numbers}
        self._unsettled.difference_update(numbers)

    def take(self, count: int, place: str) -> list[Any]:
        """The next samples. The generators are then ready for collating them."""
        self._seeds.start(place)
        for state in self._shared.values():
            state.restore()
        if self._unsettled and len(self._held) < count:
            drawn = self._hold_next()
            for number in self._unsettled.difference(drawn):
                self._shared[number] = self._opened[number]
                self._shared[number].restore()
            self._unsettled.clear()
        taken = self._held
        self._held = []
        taken += itertools.islice(self._samples, count - len(taken))
        if self._shared:
            self._shared = self._remember(self._shared)
            self._seeds.start(f"{place}/collating")
        return taken

    def _hold_next(self) -> Opening:
        generators = self._seeds.generators
        before = [generator.get_state() for generator in generators]
        self._held += itertools.islice(self._samples, 1)
        after = [generator.get_state() for generator in generators]
        return {number: zlib.crc32(state) for number, state in enumerate(after) if state != before[number]}

    def _remember(self, numbers: Iterable[int]) -> dict[int, Remembered]:
        return {number: Remembered([self._seeds.generators[number]]) for number in numbers}


def _lazily(stream: Iterable[Any]) -> Iterator[Any]:
    """It opens the stream with the first sample, under that sample's seeds, and never asks again after the last."""
    for sample in stream:  # noqa: UP028  # "yield from" would close a generator that the script may still want
        yield sample
