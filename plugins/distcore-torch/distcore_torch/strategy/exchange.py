"""Combine a few numbers over all ranks in 2 log2(N) hops. Importing this imports torch.

gloo's all-reduce is a ring, which takes 2(N - 1) hops in sequence even for one number. Here the numbers go up a
binomial tree to rank 0, and the result comes back down, through gloo's sends and receives.

Two ranks never send to each other at once. That would halve the hops, but gloo's reading thread spins while a
connection is being written to, which on a host with no idle core stalls both ranks for milliseconds.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist

#: Keeps these messages apart from a pipeline's and the script's, which may travel in the same group.
_TAG = 0xD15C
_COMBINE: Mapping[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


class Exchange:
    """The exchanges of one gloo group. Every rank gets the same result, bit for bit."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # The group's own methods, since torch.distributed's checks around them take as long as a hop on one node.
        self._group = group or cast("dist.ProcessGroup", dist.group.WORLD)
        self._parent, self._children = _place_in_tree(dist.get_rank(), dist.get_world_size())
        self._count = 0
        self._is_waiting = False

    @property
    def pending(self) -> str | None:
        """A description of the exchange that this rank is in. torch's flight recorder sees no send of gloo's."""
        return f"gloo:all_reduce (exchange {self._count} of the hosts)" if self._is_waiting else None

    def reduce(self, values: Sequence[float], op: str, alongside: Sequence[torch.Tensor] = ()) -> list[float]:
        """The ``sum``, ``min`` or ``max`` of each number over the ranks. Vectors ``alongside`` are reduced in place."""
        numbers = array("d", values)
        if not numbers:
            return []
        parts = [torch.frombuffer(numbers, dtype=torch.float64), *alongside]
        vector = torch.cat(parts) if alongside else parts[0]
        self.reduce_in_place(vector, op)
        if alongside:
            for part, result in zip(parts, vector.split([len(part) for part in parts]), strict=True):
                part.copy_(result)
        return numbers.tolist()

    def reduce_in_place(self, vector: torch.Tensor, op: str) -> None:
        """The same for a vector on the host. Every hop carries all of it, so it must be small."""
        self._count += 1
        self._is_waiting = True
        try:
            for transfer in self._transfers(vector, op):
                transfer.wait()  # on one line, since a hang's diagnosis groups the ranks by their stacks
        finally:
            self._is_waiting = False

    def _transfers(self, own: torch.Tensor, op: str) -> Iterator[dist.Work]:
        """Start this rank's sends and receives. Each must have ended before the next is asked for."""
        for child in self._children:
            received = torch.empty_like(own)
            yield self._receive(received, child)
            _COMBINE[op](own, received, out=own)
        if self._parent is not None:
            answer = self._receive(own, self._parent)  # it comes only after the send has ended
            yield self._send(own, self._parent)
            yield answer
        for child in reversed(self._children):
            yield self._send(own, child)

    def _send(self, numbers: torch.Tensor, rank: int) -> dist.Work:
        return self._group.send([numbers], rank, _TAG)

    def _receive(self, numbers: torch.Tensor, rank: int) -> dist.Work:
        return self._group.recv([numbers], rank, _TAG)


def _place_in_tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent, and its children from the smallest subtree to the largest."""
    children = []
    distance = 1
    while rank % (2 * distance) == 0 and rank + distance < size:
        children.append(rank + distance)
        distance *= 2
    parent = rank & (rank - 1) if rank else None  # without its lowest bit
    return parent, children
