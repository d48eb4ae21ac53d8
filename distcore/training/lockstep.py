"""Keep ranks that have different amounts of data running the same number of passes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

from distcore.training.backend import AnyBackend
from distcore.training.micro_batches import MicroBatch

T = TypeVar("T")
AnyEngine = AnyBackend


def borrow(engine: AnyEngine, own: T | None, lender: int) -> T:
    """``own``, or on a rank that has none, a copy of the one that the rank ``lender`` has. It is a collective."""
    is_lender = engine.strategy.environment.global_rank == lender
    lent = engine.strategy.broadcast(engine.map_tensors(engine.to_host, own) if is_lender else None, lender)
    found = lent if own is None else own
    assert found is not None
    return found


def in_lockstep(engine: AnyEngine, micro_batches: Iterable[MicroBatch]) -> Iterator[list[MicroBatch]]:
    """The micro-batches of one pass at a time, with fillers for this rank until every rank has run out."""
    count = engine.strategy.plan.parallel.micro_batch_num
    remaining = iter(micro_batches)
    last: MicroBatch | None = None
    while True:
        taken = list(itertools.islice(remaining, count))
        if not engine.needs_fillers:
            if not taken:
                return
            yield taken
            continue
        states = engine.strategy.all_gather((bool(taken), bool(taken or last)))
        if not any(has_more for has_more, _ in states):
            return
        last = taken[-1] if taken else last
        if last is None or not all(has_sample for _, has_sample in states):
            last = borrow(engine, last, lender=states.index((True, True)))
        yield [*taken, *[last.filler()] * (count - len(taken))]
