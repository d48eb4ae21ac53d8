"""Decide which steps to watch, and check that their updates have moved the weights.

The check goes by results, so it catches what no guard foresaw: a script that edits one rank's weights, or a patch of a
framework that a new release has undone. A step that is not watched reads no tensor and makes no exchange.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, SupportsFloat

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.micro_batches import MicroBatch
from distcore.training.self_check import inputs, replicas, summaries
from distcore.training.self_check.replicas import Weights
from distcore.training.self_check.wording import describe_names, describe_ranks

#: Frameworks learn an order or rebuild their buckets in the first two steps, so the third is the first ordinary one.
_FIRST_STEPS = (1, 3)
#: The updates in a row that must leave a weight as it was.
_PATIENCE = 3
#: The same, for an optimizer that keeps statistics. It may only gather them at first: RAdam does so for five updates.
_PATIENCE_WITH_STATE = 16
#: Of the parts that have no copy to be compared with, a save reads only this many, to see that they still move.
_SAMPLE = 8


class _Report(NamedTuple):
    """What each rank tells the others."""

    checksums: Mapping[str, int]
    has_moved: bool = False
    #: Whether a weight has not moved, so that the next step is to be watched.
    has_doubts: bool = False
    #: For each parameter that should have moved by now, the updates that have left it as it was.
    stuck: Mapping[str, int] = {}
    #: The parameters that have a gradient, and are in no optimizer.
    left_out: Sequence[str] = ()


class SelfCheck:
    """Checks an Engine's first steps, and its weights before each save. Call its methods on every rank."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend
        plan = backend.strategy.plan
        self._splits_model = plan.world_size > plan.layout.size("data")
        #: The labels that only one rank has used at the last check.
        self._unshared: set[str] = set()
        self.is_on = backend.has_values and backend.checks_itself
        self.restart()

    def restart(self) -> None:
        """Take the next steps for the first, as after loading a checkpoint."""
        self._steps = 0
        self._has_moved = False
        self._has_doubts = False
        #: The summaries before the first step, before the step that is being watched, and at the last check.
        self._initial: Weights = {}
        self._before: Weights = {}
        self._last: Weights = {}
        self._steps_at_last_check = 0
        #: For each parameter, the updates in a row that should have moved it and have not.
        self._misses: Counter[str] = Counter()
        #: Those that have missed an update and then moved, so that the optimizer is known to leave some out.
        self._resting: set[str] = set()
        self._driven: list[str] = []
        self._left_out: list[str] = []
        self._micro_batches: Sequence[MicroBatch] = ()
        self._inputs: list[inputs.Input] = []
        self._passes_change_inputs = False

    @property
    def _is_watching(self) -> bool:
        """A warm-up or a search for the loss scale may move nothing at first, so steps 2, 4, 8 ... stand by."""
        number = self._steps + 1
        is_standing_by = not self._has_moved and number.bit_count() == 1
        return self.is_on and (number in _FIRST_STEPS or self._has_doubts or is_standing_by)

    def before_passes(self, micro_batches: Sequence[MicroBatch], step: int) -> None:
        """It comes first, since inputs of different shapes would hang the passes."""
        if not self._splits_model:
            return
        self._micro_batches = micro_batches
        if self._is_watching:
            self._inputs = inputs.summarize(self._backend, micro_batches)
            inputs.require_same(self._backend, self._inputs, step)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The context for ``apply_gradients``."""
        if not self._is_watching:
            yield
            return
        self._before = self._summarize_weights()
        self._initial = self._initial or self._before
        self._driven = []
        self._left_out = []
        self._backend.note_gradient = self._note_gradient
        try:
            yield
        finally:
            self._backend.note_gradient = None

    def _note_gradient(self, name: str, weight: Any, gradient: Any, rate: float | None) -> None:
        chunks = self._backend.value_chunks
        if rate is None:
            self._left_out.append(name)
        elif summaries.must_move(chunks(weight), chunks(gradient), rate):
            self._driven.append(name)

    def after_step(self, step: int, norm: SupportsFloat) -> None:
        was_watched = self._is_watching
        self._steps += 1
        if not was_watched:
            return
        if self._inputs and repr(self._inputs) != repr(inputs.summarize(self._backend, self._micro_batches)):
            self._passes_change_inputs = True
        self._inputs = []
        weights = self._summarize_weights()
        moved = _changed(self._before, weights)
        if math.isfinite(norm):
            self._resting |= moved & self._misses.keys()
            missed = [name for name in self._driven if name not in moved and name not in self._resting]
            self._misses = Counter({name: self._misses[name] + 1 for name in missed})
        patience = _PATIENCE_WITH_STATE if self._misses and self._backend.has_optimizer_state() else _PATIENCE
        stuck = {name: misses for name, misses in self._misses.items() if misses >= patience}
        own = _Report(replicas.checksums(weights), bool(moved), bool(self._misses), stuck, self._left_out)
        reports = self._compare(own, weights, step)
        self._has_moved |= any(report.has_moved for report in reports)
        _require_none_stuck(reports, step)
        left_out = list(dict.fromkeys(name for report in reports for name in report.left_out))
        if left_out and self._steps == _FIRST_STEPS[-1]:
            self._backend.warn_once(
                f"{describe_names(left_out)} gets a gradient, but is in no optimizer, so it does not train; "
                "give it to one in make_optimizer, or freeze it"
            )

    def before_saving(self, step: int) -> None:
        if not self.is_on or not self._backend.optimizers:
            return
        # The last step's batch is still at hand, and is as it was given unless the script's passes edit it.
        if self._splits_model and not self._backend.strategy.all_reduce(float(self._passes_change_inputs), "max"):
            inputs.require_same(self._backend, inputs.summarize(self._backend, self._micro_batches), step)
        self._resting.clear()
        weights = self._summarize_weights(is_sample_enough=True)
        # The gradients are gone, so only the next step can show whether a weight was right to stay as it was.
        names = {name for named in weights.values() for name in named}
        has_rested = self._steps > self._steps_at_last_check and names != _changed(self._last, weights)
        self._compare(_Report(replicas.checksums(weights), has_doubts=has_rested or bool(self._misses)), weights, step)

    def _compare(self, own: _Report, weights: Weights, step: int) -> list[_Report]:
        workers = self._backend.strategy
        reports = workers.all_gather(own)
        self._has_doubts = any(report.has_doubts for report in reports)
        holders = Counter(label for report in reports for label in report.checksums)
        self._unshared = {label for label, count in holders.items() if count == 1}
        self._last = weights
        self._steps_at_last_check = self._steps
        replicas.require_same(workers, [report.checksums for report in reports], weights, self._initial, step)
        return reports

    def _summarize_weights(self, is_sample_enough: bool = False) -> Weights:
        backend = self._backend
        by_label = defaultdict(list)
        for name, label, tensor in backend.weight_parts():
            by_label[label].append((name, tensor))
        weights: Weights = {}
        for label, parts in by_label.items():
            if is_sample_enough and (label in self._unshared or backend.strategy.plan.world_size == 1):
                parts = sorted(parts, key=lambda part: math.prod(part[1].shape))[:_SAMPLE]
            weights[label] = {name: summaries.summarize(backend.value_chunks(tensor)) for name, tensor in parts}
        return weights


def _changed(before: Weights, after: Weights) -> set[str]:
    return {
        name
        for label, named in after.items()
        for name, summary in named.items()
        if summary != before.get(label, {}).get(name)
    }


def _require_none_stuck(reports: Sequence[_Report], step: int) -> None:
    names = list(dict.fromkeys(name for report in reports for name in report.stuck))
    if names:
        ranks = [rank for rank, report in enumerate(reports) if names[0] in report.stuck]
        updates = reports[ranks[0]].stuck[names[0]]
        raise DistcoreError(
            f"{describe_names(names)} has not moved on {describe_ranks(ranks)} in the {updates} updates up to step "
            f"{step}, although it had a gradient and a learning rate; the optimizer's step does not reach the model's "
            "weights. If it is meant to wait, set engine.self_check = False; otherwise use versions of the optimizer "
            "and the framework that distcore supports"
        )
