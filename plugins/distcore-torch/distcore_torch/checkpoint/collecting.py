"""Bring the tensors of a split model to the main rank, one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distcore_torch.checkpoint.chunks import Box, bytes_of, chunks_of, is_sharded
from distcore_torch.checkpoint.state import first_names
from distcore_torch.checkpoint.writing import gather
from distcore_torch.huggingface.saving import Fetch
from distcore_torch.strategy.group import ProcessGroupStrategy

_BLOCK_BYTES = 16 << 20


@contextmanager
def collecting(
    strategy: ProcessGroupStrategy, model: nn.Module, own: Mapping[str, Any]
) -> Iterator[tuple[dict[str, Any], Fetch]]:
    """The main rank fetches inside the block. The others serve it, and enter the block when it has left.

    ``own`` has the entries of the model's state of which this rank holds a part. The main rank gets an outline of the
    whole state, with each tensor on the meta device and tied ones as one object. An all-gather would put several copies
    of each tensor on every rank, so the parts travel in small blocks on the host.
    """
    group = strategy.host_group()
    chunks = {name: chunks_of(value) for name, value in own.items() if is_sharded(value)}
    layouts = {name: (tuple(own[name].shape), own[name].dtype, list(boxes)) for name, boxes in chunks.items()}
    by_rank = gather(strategy, (layouts, {name: value for name, value in own.items() if name not in chunks}))
    found: dict[str, Any] = {}
    holders: dict[str, dict[Box, int]] = {}
    for rank, (held, objects) in enumerate(by_rank):
        found = objects | found
        for name, (shape, dtype, boxes) in held.items():
            if name not in holders:
                found[name] = torch.empty(shape, dtype=dtype, device="meta")
            holders[name] = dict.fromkeys(boxes, rank) | holders.get(name, {})
    names = first_names(model)
    sources = {name: first if first in found else name for name, first in names.items()}

    def fetch(name: str) -> torch.Tensor:
        name = sources[name]
        strategy.heartbeat()
        if list(holders[name].values()) == [0]:
            return chunks[name][next(iter(holders[name]))].cpu()
        if any(holders[name].values()):
            strategy.broadcast((name, holders[name]))
        tensor = torch.empty_like(found[name], device="cpu")
        for box, rank in holders[name].items():
            if rank == 0:
                tensor[box.region].copy_(chunks[name][box])
                continue
            for block in _blocks(tensor[box.region]):
                received = block.contiguous()
                dist.recv(bytes_of(received), rank, group)
                block.copy_(received)
        return tensor

    while not strategy.is_main and (request := strategy.broadcast(None)):
        wanted, senders = request
        strategy.heartbeat()
        for box in (box for box, rank in senders.items() if rank == strategy.environment.global_rank):
            for block in _blocks(chunks[wanted][box]):
                dist.send(bytes_of(block.cpu()), 0, group)
    try:
        yield {name: found[source] for name, source in sources.items() if source in found}, fetch
    finally:
        if strategy.is_main:
            strategy.broadcast(None)


def full_state(strategy: ProcessGroupStrategy, model: nn.Module, own: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the model's whole state on the main rank's CPU, and an empty dict on the others."""
    with collecting(strategy, model, own) as (outline, fetch):
        copies: dict[int, Any] = {}
        for name, value in outline.items():
            if id(value) not in copies:
                copies[id(value)] = fetch(name).clone() if torch.is_tensor(value) else value
    return {name: copies[id(value)] for name, value in outline.items()}


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows = torch.atleast_1d(tensor)
    return tuple(rows.split(max(_BLOCK_BYTES * len(rows) // rows.nbytes, 1)))
