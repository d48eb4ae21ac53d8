"""Bring the tensors of a split model to the main rank, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from distcore_torch.dtensors import Region, local, region_of

if TYPE_CHECKING:
    from distcore_torch.strategy.group import ProcessGroupStrategy

#: Takes a name in the model's state, and returns the whole tensor on the CPU.
Fetch = Callable[[str], torch.Tensor]
_BLOCK_BYTES = 16 << 20


@contextmanager
def collecting(
    strategy: ProcessGroupStrategy, whole: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]
) -> Iterator[Fetch]:
    """The main rank fetches inside the block. The others serve it, and enter the block when it has left.

    ``whole`` has every tensor's shape and type, and ``own`` has the tensors of which this rank holds a part. An
    all-gather would put several copies of each tensor on every rank, so the parts travel in small blocks on the host.
    """
    group = strategy.host_group()

    def holders_of(name: str) -> dict[int, Region]:
        regions = strategy.all_gather(region_of(own[name]) if name in own else None)
        strategy.heartbeat()
        first_ranks = {repr(region): rank for rank, region in reversed(list(enumerate(regions))) if region is not None}
        return {rank: regions[rank] or () for rank in sorted(first_ranks.values())}

    def fetch(name: str) -> torch.Tensor:
        tensor = torch.empty(whole[name].shape, dtype=whole[name].dtype, device="cpu")
        for rank, region in holders_of(strategy.broadcast(name)).items():
            if rank == 0:
                tensor[region].copy_(local(own[name].detach()))
            for block in _blocks(tensor[region]) if rank else ():
                received = block.contiguous()
                dist.recv(received.view(-1).view(torch.uint8), rank, group)
                block.copy_(received)
        return tensor

    while not strategy.is_main and (wanted := strategy.broadcast("")):
        if dist.get_rank() in holders_of(wanted):
            for part in _blocks(local(own[wanted].detach())):
                dist.send(part.cpu().contiguous().view(-1).view(torch.uint8), 0, group)
    try:
        yield fetch
    finally:
        if strategy.is_main:
            strategy.broadcast("")


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if not tensor.numel():
        return ()
    rows = torch.atleast_1d(tensor)
    return tuple(rows.split(max(_BLOCK_BYTES * len(rows) // rows.nbytes, 1)))
