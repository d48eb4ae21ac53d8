"""Which samples of an indexed dataset are in each global batch. It depends on neither the layout nor the framework.

Checkpoints store a position in this order, so a change to it is a change to their format.
"""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_ROUNDS = 6
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15
_LOW_64_BITS = 2**64 - 1


class Permutation:
    """A shuffle of ``range(size)`` that computes any one element directly, so that no rank holds a list of the dataset.

    It is a Feistel network on a square grid that covers the range, applied again whenever it lands outside the range.
    """

    def __init__(self, size: int, seed: str) -> None:
        # a tiny grid mixes badly
        self._size = size
        self._side = math.isqrt(max(size, 64) - 1) + 1
        self._keys = struct.unpack_from(f"<{_ROUNDS}Q", hashlib.sha512(seed.encode()).digest())

    def __getitem__(self, index: int) -> int:
        side = self._side
        while True:
            left, right = divmod(index, side)
            for key in self._keys:
                mixed = (right + key) * _ODD_MULTIPLIER & _LOW_64_BITS
                mixed = (mixed ^ mixed >> 32) * _ODD_MULTIPLIER & _LOW_64_BITS
                left, right = right, (left + (mixed >> 32)) % side
            if (index := left * side + right) < self._size:
                return index


@dataclass(frozen=True, kw_only=True)
class IndexBatches:
    """One data rank's sample indices for each global batch, from a position to the end of the last epoch."""

    size: int
    shuffle: bool
    seed: int
    global_size: int
    drop_last: bool
    data_rank: int
    data_ranks: int
    epochs: range
    #: The samples of the first epoch that have already been trained on.
    offset: int

    def spans(self) -> Iterator[tuple[int, range]]:
        """For each global batch, its epoch and the places in that epoch's order that it covers."""
        for epoch in self.epochs:
            for start in self._starts(self.offset if epoch == self.epochs.start else 0):
                yield epoch, range(start, min(start + self.global_size, self.size))

    def _starts(self, offset: int) -> range:
        return range(offset, self.size - (self.global_size - 1 if self.drop_last else 0), self.global_size)

    def __iter__(self) -> Iterator[list[int]]:
        """A loader cannot collate nothing, so a rank that has no share of a batch is given the first sample."""
        for epoch, places in self.spans():
            order = Permutation(self.size, f"{self.seed}/{epoch}") if self.shuffle else range(self.size)
            yield [order[place] for place in places[self.data_rank :: self.data_ranks] or places[:1]]

    def __len__(self) -> int:
        return len(self.epochs) and len(self._starts(self.offset)) + (len(self.epochs) - 1) * len(self._starts(0))

    def __contains__(self, indices: object) -> bool:
        return any(indices == batch for batch in self)
