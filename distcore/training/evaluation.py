"""The passes of ``evaluate`` and ``predict``, which change no weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distcore.supervision import rank
from distcore.training.backend import AnyBackend
from distcore.training.batching.division import Division, sizes_up_to
from distcore.training.batching.splitting import CannotSplit, count_rows
from distcore.training.data.reader import Batches
from distcore.training.lockstep import Passes
from distcore.training.losses import Predictions
from distcore.training.micro_batches import MicroBatch
from distcore.training.randomness import PassSeeds, Seeds
from distcore.training.sums import LossSums, sum_groups

#: Reading the losses makes the host wait for the device.
_PASSES_BETWEEN_READS = 100
_BATCHES_IN_EXCHANGE = 64


class Evaluation:
    """One call of ``evaluate`` or ``predict``."""

    def __init__(self, backend: AnyBackend, division: Division, seeds: Seeds, prefers_unpacking: bool = True) -> None:
        self._backend = backend
        self._division = division
        self._seeds = seeds
        self._passes = Passes(backend, division)
        self._passes.prefers_unpacking = prefers_unpacking

    def evaluate(self, batches: Iterable[object]) -> float:
        """The global loss over every data rank's batches."""
        backend = self._backend
        own = LossSums()
        with self._evaluating(), backend.losses.evaluating():
            for number, _ in enumerate(self._run(batches, splits_any=True, in_order=False), 1):
                if number % _PASSES_BETWEEN_READS == 0:
                    backend.losses.take(into=own)
            backend.losses.take(into=own)
            sums = LossSums(*(number / backend.ranks_per_loss for number in backend.sum_over_ranks(own.numbers())))
        sums.require_exact()
        return sums.loss(of_no_weight=math.nan)

    def predict(self, batches: Iterable[object], function: Callable[..., object] | None, gather: bool) -> list[Any]:
        """The function's result for each of this data rank's micro-batches; with ``gather``, for every rank's."""
        backend = self._backend
        placed: list[tuple[tuple[int, int], object]] = []
        losses = backend.losses
        predictions = Predictions(backend, backend.strategy.plan, function or _model_output)
        backend.losses = predictions
        try:
            with self._evaluating():
                for batch_number, one_pass in self._run(batches, splits_any=False, in_order=gather):
                    real = [micro for micro in one_pass if not micro.is_filler and micro.key in predictions.results]
                    results = [((batch_number, micro.number), predictions.results[micro.key]) for micro in real]
                    placed += self._from_last_stage(results)
                    predictions.results.clear()
        finally:
            backend.losses = losses
        ordered = self._gathered(placed) if gather else placed
        return [result for _, result in ordered]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        readings = self._backend.strategy._readings
        outer_seeds = self._backend.seeds
        readings.is_evaluating = True
        try:
            with self._backend.evaluating(), self._seeds.remembered():
                yield
        finally:
            readings.is_evaluating = False
            self._backend.seeds = outer_seeds

    def _run(
        self, batches: Iterable[object], splits_any: bool, in_order: bool
    ) -> Iterator[tuple[int, list[MicroBatch]]]:
        """Run each pass, and then yield its batch's number and its micro-batches."""
        backend = self._backend
        per_pass = backend.strategy.plan.parallel.micro_batch_num
        if isinstance(batches, Batches) and batches.is_unread:
            padded = self._from_loader(batches, in_order)
        else:
            padded = self._from_script(batches, splits_any)
        for batch_number, micro_batches in enumerate(padded):
            backend.seeds = PassSeeds(self._seeds.within(batch_number))
            for start in range(0, len(micro_batches), per_pass):
                one_pass = micro_batches[start : start + per_pass]
                backend.run_micro_batches(one_pass, is_training=False)
                rank.report_progress()
                yield batch_number, one_pass

    def _from_loader(self, batches: Batches, in_order: bool) -> Iterator[list[MicroBatch]]:
        """Every rank gets the same number of items, and knows from each whether some rank has no samples."""
        batches.close()
        request = replace(batches.request, shuffle=False) if in_order else batches.request
        whole_pass = batches.reader.whole_pass(request, batches.epochs, self._seeds, whole=request.is_batched)
        items = itertools.islice(whole_pass, batches.evaluated_at_most)
        if request.is_batched:
            yield from self._from_script((item.batches[0] for item in items), splits_any=False)
            return
        for item in items:
            parts = self._passes.of_item(item)
            yield self._passes.with_fillers(parts, item.note.has_empty_shares) if self._backend.needs_fillers else parts

    def _from_script(self, batches: Iterable[object], splits_any: bool) -> Iterator[list[MicroBatch]]:
        """Each rank may have any number of batches, of any size."""
        self._backend.strategy._readings.evaluated = None
        split_batches = (self._split(batch, splits_any) for batch in batches)
        if not self._backend.needs_fillers:
            yield from split_batches
            return
        strategy = self._backend.strategy
        ranks = strategy.plan.world_size
        # Reading ahead could change what a loader or a generator gives. A list is there already.
        own_window = _BATCHES_IN_EXCHANGE if isinstance(batches, list | tuple) else 1
        window = int(strategy.all_reduce(float(own_window), "min"))
        split_or_ended = itertools.chain(split_batches, itertools.repeat(None))
        while True:
            coming = list(itertools.islice(split_or_ended, window))
            sums = sum_groups(strategy.sum_over_ranks, *map(_counts_of, coming))
            for parts, (ended, empty, total, squares) in zip(coming, sums, strict=True):
                if ended == ranks:
                    return
                is_even = total**2 == ranks * squares
                count = len(parts or ())
                most = count if is_even else int(strategy.all_reduce(float(count), "max"))
                yield self._passes.with_fillers(parts or [], empty > 0, most, is_even) if most else []

    def _split(self, batch: object, splits_any: bool) -> list[MicroBatch]:
        readings = self._backend.strategy._readings
        form = readings.evaluated.forms[0] if readings.evaluated else None
        readings.evaluated = None
        values = self._passes.as_arguments(batch, form)
        rows = count_rows(values, form)
        micro_size = self._backend.strategy.plan.batch.micro_size
        sizes = sizes_up_to(micro_size, rows) if micro_size else self._division.sizes_in(rows)
        first = self._division.data_rank * max(self._division.passes, len(sizes) if splits_any else 1)
        if splits_any:
            try:
                return self._passes.parts(values, sizes, form, first)
            except CannotSplit:
                self._backend.warn_once(
                    "evaluate() cannot split these batches into batch.micro_size, and runs each whole; pass it "
                    "engine.batches(...) itself, which collates each micro-batch apart"
                )
        return self._passes.parts(values, [rows] if rows else [], form, first)

    def _from_last_stage(self, results: list[Any]) -> list[Any]:
        """In a pipeline only the last stage has the results, so it sends them to the other stages."""
        backend = self._backend
        if backend.strategy.plan.parallel.pipeline_stage == 1:
            return results
        received = backend.from_last_stage(backend.map_tensors(backend.to_host, results))
        return backend.map_tensors(backend.to_device, received)

    def _gathered(self, placed: list[tuple[tuple[int, int], object]]) -> list[tuple[tuple[int, int], object]]:
        """Every data rank's results in host memory, in order. One rank speaks for each copy of the model."""
        backend = self._backend
        strategy = backend.strategy
        is_speaker = strategy.environment.global_rank in strategy.plan.layout.groups("data")[0]
        shares = strategy.all_gather(backend.map_tensors(backend.to_host, placed) if is_speaker else [])
        ordered = [(place[0], number, entry) for number, share in enumerate(shares) for place, entry in share]
        return [((batch, number), entry) for batch, number, entry in sorted(ordered, key=lambda found: found[:2])]


def _counts_of(parts: list[MicroBatch] | None) -> list[float]:
    """A rank's numbers for a batch: whether it has ended, whether it is empty, and its passes."""
    count = len(parts or ())
    return [parts is None, count == 0, count, count**2]


def _model_output(model: Callable[..., object], *batch: object) -> object:
    if len(batch) == 1 and isinstance(batch[0], Mapping):
        return model(**batch[0])
    return model(*batch)
