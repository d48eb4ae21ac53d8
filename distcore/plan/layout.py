"""Which ranks work together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distcore.errors import DistcoreError
from distcore.findings import did_you_mean

_DATA = ("replicate", "shard")


class LayoutError(DistcoreError, ValueError):
    """An axis or a rank that the layout does not have."""


def _parts(axis: str) -> tuple[str, ...]:
    return _DATA if axis == "data" else (axis,)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The ranks as a grid, in the backend's own order.

    The axes are ``replicate``, ``shard``, ``pipeline``, ``context`` and ``model``; ``data`` is replicate x shard.
    """

    #: The axes' names, from the slowest-varying to the fastest.
    axes: tuple[str, ...]
    #: The size of each axis.
    shape: tuple[int, ...]

    @classmethod
    def _arrange(cls, order: Sequence[str], sizes: Mapping[str, int]) -> Layout:
        named = [part for axis in order for part in _parts(axis)]
        axes = (*(axis for axis in sizes if axis not in named and axis != "repeat"), *named)
        return cls(axes=axes, shape=tuple(sizes.get(axis, 1) for axis in axes))

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    def size(self, axis: str) -> int:
        """The number of ranks in each group of ``axis``.

        Args:
            axis: One of ``axes``, or ``data``.
        """
        return math.prod(self.shape[self._index(part)] for part in _parts(axis))

    def coordinates(self, rank: int) -> dict[str, int]:
        """A rank's position on every axis, ``data`` included.

        Args:
            rank: A global rank.
        """
        if not 0 <= rank < self.world_size:
            raise LayoutError(f"rank {rank} is outside a world of {self.world_size}")
        position = {axis: rank // self._stride(axis) % self.size(axis) for axis in self.axes}
        return position | {"data": position["replicate"] * self.size("shard") + position["shard"]}

    def groups(self, axis: str) -> list[list[int]]:
        """The sets of ranks that differ only on ``axis``, each in the order of its coordinate.

        Args:
            axis: One of ``axes``, or ``data``.
        """
        inside = self._offsets(_parts(axis))
        starts = self._offsets([other for other in self.axes if other not in _parts(axis)])
        return [[start + offset for offset in inside] for start in starts]

    def _index(self, axis: str) -> int:
        if axis not in self.axes:
            raise LayoutError(f"there is no axis {axis!r}; {did_you_mean(axis, [*self.axes, 'data'])}")
        return self.axes.index(axis)

    def _stride(self, axis: str) -> int:
        return math.prod(self.shape[self._index(axis) + 1 :])

    def _offsets(self, axes: Sequence[str]) -> list[int]:
        offsets = [0]
        for axis in axes:
            stride = self._stride(axis)
            size = self.size(axis)
            offsets = [offset + step * stride for offset in offsets for step in range(size)]
        return offsets
