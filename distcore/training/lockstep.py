"""Turn a rank's data into micro-batches, with fillers, so that ranks with less data still join every collective."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching.division import Division
from distcore.training.batching.items import Item, Note
from distcore.training.batching.splitting import Form, count_rows, split
from distcore.training.micro_batches import MicroBatch

T = TypeVar("T")


def borrow(backend: AnyBackend, own: T | None) -> T:
    """``own``, or on a rank that has none, a copy of the first rank's that has one. It is a collective."""
    strategy = backend.strategy
    own_rank = strategy.environment.global_rank or 0
    lender = int(strategy.all_reduce(strategy.plan.world_size if own is None else own_rank, "min"))
    if lender == strategy.plan.world_size:
        raise DistcoreError("no rank has a sample in this batch")
    lent = strategy.broadcast(backend.map_tensors(backend.to_host, own) if own_rank == lender else None, lender)
    found = lent if own is None else own
    assert found is not None
    return found


class Passes:
    """Makes the micro-batches of one step after another, or of one evaluation's batches."""

    def __init__(self, backend: AnyBackend, division: Division) -> None:
        self._backend = backend
        self._division = division
        #: Whether a tuple or a list that could be either is taken for several arguments, as against one.
        self.prefers_unpacking = True
        #: What this rank's fillers repeat, for as long as some rank has no samples.
        self._stand_in: MicroBatch | None = None
        self._takes: dict[int, bool] = {}

    def of_share(self, values: tuple[Any, ...], note: Note | None) -> list[MicroBatch]:
        """Split a share that has been collated whole. ``note`` is that of the loader's batch that it came from."""
        division = self._division
        form = note.forms[0] if note else None
        rows = count_rows(values, form, division.full_share)
        if division.full_share and rows > division.full_share and self._backend.limits_share:
            raise DistcoreError(
                f"step() got {rows} samples, but a data rank's share of batch.global_size "
                f"({self._backend.strategy.plan.batch.global_size}) is {division.full_share}; "
                "pass that many, or change the config"
            )
        first = note.first if note else division.data_rank * division.passes
        parts = self.parts(values, division.sizes_in(rows), form, first)
        return [replace(micro, is_unmatched=True) for micro in parts] if note and note.is_uneven else parts

    def parts(self, values: tuple[Any, ...], sizes: Sequence[int], form: Form | None, first: int) -> list[MicroBatch]:
        parts = zip(split(values, sizes, form), sizes, strict=True)
        return [MicroBatch(part, rows, number=number) for number, (part, rows) in enumerate(parts, first)]

    def of_item(self, item: Item) -> list[MicroBatch]:
        """The micro-batches of a loader's item, as arguments of the user's function."""
        if item.is_whole:
            return self.of_share(self.as_arguments(item.batches[0]), item.note)
        loaded = enumerate(zip(item.batches, item.note.forms, strict=True), item.note.first)
        return [
            MicroBatch(self.as_arguments(batch, form), form.rows, number=number, is_unmatched=item.note.is_uneven)
            for number, (batch, form) in loaded
            if form.rows
        ]

    def as_arguments(self, batch: object, form: Form | None = None) -> tuple[Any, ...]:
        """A tuple or a list is several arguments if the user's function takes that many."""
        if not isinstance(batch, tuple | list) or not self._function_takes(len(batch)):
            return (batch,)
        if self._function_takes(1):
            is_list_of_samples = form is not None and form.is_list_of_samples
            if is_list_of_samples or (len(batch) > 1 and not self.prefers_unpacking):
                return (batch,)
        return tuple(batch)

    def _function_takes(self, count: int) -> bool:
        if count not in self._takes:
            self._takes[count] = self._backend.losses.takes(count)
        return self._takes[count]

    def with_fillers(
        self, parts: list[MicroBatch], has_empty_shares: bool, count: int = 0, is_even: bool = False
    ) -> list[MicroBatch]:
        """Pad to ``count``, by default a full step's number, where passes hold collectives.

        ``is_even`` says that every rank is known to have as many parts.
        """
        if not has_empty_shares:
            self._stand_in = None
        elif self._stand_in is None:
            self._stand_in = borrow(self._backend, parts[-1] if parts else None)
        last = parts[-1] if parts else self._stand_in
        if last is None:
            raise DistcoreError("this rank's batch is empty; give each rank a sample, or use engine.batches()")
        # A rank with no samples still runs one pass, to join the gradients' reduction.
        passes = max(len(parts), 1)
        if self._backend.needs_fillers:
            per_schedule = self._backend.strategy.plan.parallel.micro_batch_num
            passes = math.ceil((count or self._division.passes) / per_schedule) * per_schedule
            is_only_pass = passes == 1 and self._backend.limits_share
            if (is_even or is_only_pass) and not has_empty_shares and passes == len(parts):
                return [replace(micro, is_matched=True) for micro in parts]
        return parts + [last.filler()] * (passes - len(parts)) if passes > len(parts) else parts
