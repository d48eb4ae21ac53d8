"""The passes of ``evaluate`` and ``predict``, which change no weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distcore.supervision import rank
from distcore.training.backend import AnyBackend
from distcore.training.lockstep import in_lockstep
from distcore.training.losses import Predictions
from distcore.training.micro_batches import MicroBatch, count_rows, split
from distcore.training.sums import LossSums


def evaluate(backend: AnyBackend, batches: Iterable[object], prefer_unpacking: bool) -> float:
    """The global loss over every data rank's batches."""
    own = LossSums()
    wholes = (_as_arguments(backend, batch, prefer_unpacking) for batch in batches)
    micro_batches = itertools.chain.from_iterable(_split(backend, whole) for whole in wholes)
    with backend.evaluating():
        for one_pass in in_lockstep(backend, micro_batches):
            backend.run_micro_batches(one_pass, is_training=False)
            backend.losses.take(into=own)
            rank.report_progress()
        sums = LossSums(*backend.sum_over_ranks(own.numbers()))
    sums.require_exact()
    return sums.loss(of_no_weight=math.nan)


def predict(backend: AnyBackend, batches: Iterable[object], function: Callable[..., object] | None) -> list[Any]:
    """The function's result for each of this data rank's batches."""
    results: list[object] = []
    losses = backend.losses
    predictions = Predictions(backend, backend.strategy.plan, function or _model_output)
    wholes = (_as_arguments(backend, batch, prefer_unpacking=True) for batch in batches)
    backend.losses = predictions
    try:
        with backend.evaluating():
            for one_pass in in_lockstep(backend, (whole for whole in wholes if whole.rows)):
                backend.run_micro_batches(one_pass, is_training=False)
                keys = [micro.key for micro in one_pass if not micro.is_filler and micro.key in predictions.results]
                results += _from_last_stage(backend, [predictions.results[key] for key in keys])
                predictions.results.clear()
                rank.report_progress()
    finally:
        backend.losses = losses
    return results


def _from_last_stage(backend: AnyBackend, results: list[object]) -> list[object]:
    """In a pipeline only the last stage has the results, so it sends them to the other stages."""
    if backend.strategy.plan.parallel.pipeline_stage == 1:
        return results
    received = backend.from_last_stage(backend.map_tensors(backend.to_host, results))
    return backend.map_tensors(backend.to_device, received)


def _as_arguments(backend: AnyBackend, batch: Any, prefer_unpacking: bool) -> MicroBatch:
    """A tuple or a list is several arguments if the user's function takes that many."""
    is_unpacked = isinstance(batch, tuple | list) and backend.losses.takes(len(batch))
    if is_unpacked and backend.losses.takes(1):
        is_unpacked = prefer_unpacking or len(batch) == 1
    return MicroBatch(tuple(batch) if is_unpacked else (batch,), count_rows(batch, backend.is_tensor))


def _split(backend: AnyBackend, whole: MicroBatch) -> list[MicroBatch]:
    plan = backend.strategy.plan
    if plan.batch.micro_size:
        return split(whole, math.ceil(whole.rows / plan.batch.micro_size), backend.is_tensor)
    return split(whole, plan.micro_batches_per_step, backend.is_tensor)


def _model_output(model: Callable[..., object], *batch: object) -> object:
    if len(batch) == 1 and isinstance(batch[0], Mapping):
        return model(**batch[0])
    return model(*batch)
