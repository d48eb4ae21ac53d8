"""Combine a few numbers over all ranks in log2(N) hops. Importing this imports torch.

gloo's all-reduce is a ring, which takes 2(N - 1) hops in sequence even for one number. Here each rank swaps what it has
with a partner whose distance doubles in each round, through gloo's sends and receives.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

#: Keeps these messages apart from a pipeline's and the script's, which may travel in the same group.
_TAG = 0xD15C
_COMBINE: Mapping[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


class Exchange:
    """The exchanges of one gloo group. Every rank gets the same result, bit for bit."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # The group's own methods, since torch.distributed's checks around them take as long as a hop on one node.
        self._group: Any = group or dist.group.WORLD
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        #: The ranks below this power of two swap. Each of the others leaves its numbers with one of them.
        self._swapping = 1 << (self._size.bit_length() - 1)
        self._count = 0
        self._is_waiting = False

    @property
    def pending(self) -> str | None:
        """A description of the exchange that this rank is in. torch's flight recorder sees no send of gloo's."""
        return f"gloo:all_reduce (exchange {self._count} of the hosts)" if self._is_waiting else None

    def reduce(self, values: Sequence[float], op: str) -> list[float]:
        """The ``sum``, ``min`` or ``max`` of each number over the ranks."""
        numbers = array("d", values)
        if numbers:
            self.reduce_in_place(torch.frombuffer(numbers, dtype=torch.float64), op)
        return numbers.tolist()

    def reduce_in_place(self, vector: torch.Tensor, op: str) -> None:
        """The same for a vector on the host. Every hop carries all of it, so it must be small."""
        self._count += 1
        self._is_waiting = True
        try:
            self._combine(vector, op)
        finally:
            self._is_waiting = False

    def _combine(self, own: torch.Tensor, op: str) -> None:
        partner_beyond = self._rank ^ self._swapping
        if self._rank >= self._swapping:
            self._send(own, partner_beyond)
            self._group.recv([own], partner_beyond, _TAG).wait()
            return

        combine = _COMBINE[op]
        received = torch.empty_like(own)
        if partner_beyond < self._size:
            self._group.recv([received], partner_beyond, _TAG).wait()
            combine(own, received, out=own)
        distance = 1
        while distance < self._swapping:
            self._swap(own, received, partner=self._rank ^ distance)
            combine(own, received, out=own)
            distance *= 2
        if partner_beyond < self._size:
            self._send(own, partner_beyond)

    def _swap(self, own: torch.Tensor, received: torch.Tensor, partner: int) -> None:
        receiving = self._group.recv([received], partner, _TAG)
        self._send(own, partner)
        receiving.wait()

    def _send(self, numbers: torch.Tensor, rank: int) -> None:
        self._group.send([numbers], rank, _TAG).wait()
