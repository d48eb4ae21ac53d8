"""Check that the ranks that split one model were given the same inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.micro_batches import MicroBatch
from distcore.training.self_check import summaries
from distcore.training.self_check.summaries import Summary

#: A script may compute its inputs on each rank, as from a frozen encoder.
_ROUNDINGS = 8


class Input(NamedTuple):
    """One tensor of a step's batch."""

    micro_batch: int
    position: int
    shape: tuple[int, ...]
    summary: Summary


def summarize(backend: AnyBackend, micro_batches: Sequence[MicroBatch]) -> list[Input]:
    return [
        Input(number, position, tuple(tensor.shape), summaries.summarize(backend.value_chunks(tensor)))
        for number, micro in enumerate(micro_batches)
        if not micro.is_filler
        for position, tensor in enumerate(backend.tensors_in(micro.values))
    ]


def require_same(backend: AnyBackend, own: Sequence[Input], step: int) -> None:
    """Raise on every rank unless those of each data rank agree. It is a collective."""
    workers = backend.strategy
    checksums = workers.all_gather((workers.data_rank, summaries.checksum(own)))
    first_ranks: dict[int | None, int] = {}
    pairs = []
    for rank, (data_rank, checksum) in enumerate(checksums):
        first = first_ranks.setdefault(data_rank, rank)
        if checksum != checksums[first][1]:
            pairs.append((first, rank))
    if not pairs:
        return
    inputs = workers.all_gather(own)
    for first, rank in pairs:
        difference = _difference(inputs[first], inputs[rank])
        if difference:
            raise DistcoreError(
                f"ranks {first} and {rank} split one model, but were given different batches in step {step}: "
                f"{difference}; use engine.batches(), or divide and seed the data by strategy.data_rank"
            )


def _difference(first: Sequence[Input], second: Sequence[Input]) -> str | None:
    if len(first) != len(second):
        return f"their micro-batches hold {len(first)} and {len(second)} tensors"
    for one, other in zip(first, second, strict=True):
        where = f"tensor {one.position} of micro-batch {one.micro_batch}"
        if one.shape != other.shape:
            return f"{where} has the shapes {list(one.shape)} and {list(other.shape)}"
        if not summaries.are_close(one.summary, other.summary, _ROUNDINGS):
            return f"{where} has different values"
    return None
