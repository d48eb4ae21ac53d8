"""Which samples of an indexed dataset are in each global batch. It depends on neither the layout nor the framework.

Checkpoints store a position in this order, so a change to it is a change to their format.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any, Protocol

_ROUNDS = 6
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15
_LOW_64_BITS = 2**64 - 1
#: For fewer places than this, NumPy is slower than a loop.
_BULK = 32


class Order(Protocol):
    """One epoch's order."""

    def take(self, spans: Sequence[range]) -> list[int]:
        """The dataset's indices at these places, one span after another."""


class Listed:
    """An order that is given in full: a range, or what a sampler has drawn."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices = indices

    def take(self, spans: Sequence[range]) -> list[int]:
        taken: list[int] = []
        for span in spans:
            taken += self._indices[span.start : span.stop]
        return taken


class Permutation:
    """A shuffle of ``range(size)`` that computes any one element directly, so that no rank holds a list of the dataset.

    It is a Feistel network on a square grid that covers the range, applied again whenever it lands outside the range.
    """

    def __init__(self, size: int, seed: str) -> None:
        self._size = size
        self._side = math.isqrt(max(size, 64) - 1) + 1  # a tiny grid mixes badly
        self._keys = struct.unpack_from(f"<{_ROUNDS}Q", hashlib.sha512(seed.encode()).digest())

    def __getitem__(self, place: int) -> int:
        index: int = self._scramble(place)
        while index >= self._size:
            index = self._scramble(index)
        return index

    def take(self, spans: Sequence[range]) -> list[int]:
        numpy = sys.modules.get("numpy")
        if numpy is None or sum(map(len, spans)) < _BULK:
            return [self[place] for place in itertools.chain(*spans)]
        places = numpy.concatenate([numpy.arange(span.start, span.stop, dtype="uint64") for span in spans])
        scrambled = self._scramble(places)
        indices: list[int] = scrambled.tolist()
        for outside in numpy.flatnonzero(scrambled >= self._size).tolist():
            indices[outside] = self[indices[outside]]
        return indices

    def _scramble(self, index: Any) -> Any:
        """One pass through the network, of a number or of an array of unsigned 64-bit numbers."""
        side = self._side
        left = index // side
        right = index - left * side
        for key in self._keys:
            mixed = (right + key) * _ODD_MULTIPLIER & _LOW_64_BITS
            mixed = (mixed ^ mixed >> 32) * _ODD_MULTIPLIER & _LOW_64_BITS
            total = left + (mixed >> 32)
            left = right
            right = total - total // side * side  # NumPy divides by a constant far faster than it takes a remainder
        return left * side + right


class Grown:
    """The shuffle of an epoch during which the dataset grew: the samples that it began with, and then each addition."""

    def __init__(self, sizes: Sequence[int], seed: str) -> None:
        edges = itertools.pairwise([0, *sizes])
        self._parts = [(range(start, stop), Permutation(stop - start, seed)) for start, stop in edges]

    def take(self, spans: Sequence[range]) -> list[int]:
        taken = []
        for span, (part, shuffle) in itertools.product(spans, self._parts):
            inside = range(max(span.start, part.start) - part.start, min(span.stop, part.stop) - part.start)
            taken += [part.start + index for index in shuffle.take([inside] if inside else [])]
        return taken
