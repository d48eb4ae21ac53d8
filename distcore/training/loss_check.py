"""Find out by trial whether a loss is a mean or a sum over its samples, where the backend cannot tell.

The trial calls the loss function a few more times, which a script may notice. So it is made once, only for a loss that
is in doubt, and only where the answer matters: when a step has more than one micro-batch.
"""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching.splitting import CannotSplit, select
from distcore.training.lockstep import borrow
from distcore.training.micro_batches import MicroBatch, tensors_in
from distcore.training.randomness import PassSeeds, Seeds
from distcore.training.sums import LossSums

#: How far two values may differ, relative to their size: by rounding in fp32, in 16 bits, and by random numbers.
_FP32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2
_NOISE_TOLERANCE = 0.15
_FIX = "return a mean over the samples, or (sum of the losses, number of samples or labels that count)"


class _Behaviour(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    #: The samples affect each other's losses, or the divisor is hidden, or there are terms of both kinds.
    NEITHER = enum.auto()
    #: The batch cannot be cut, the function fails in eval mode, or its noise hides the answer.
    UNKNOWN = enum.auto()


class _Trial(NamedTuple):
    """One micro-batch in several forms. One of a single sample has no second half."""

    whole: MicroBatch
    first_half: MicroBatch
    second_half: MicroBatch
    first_half_twice: MicroBatch


class LossCheck:
    """Settles how an Engine's losses are combined. Call its methods on every rank."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend
        self._is_settled = False
        self._behaviour_in_evaluation: _Behaviour | None = None

    def finds_sum(self, sums: LossSums, micro_batches: Sequence[MicroBatch]) -> bool:
        """Whether this step has been weighed as a mean and is a sum, so that its passes must be run again.

        Args:
            sums: The step's, over all ranks.
            micro_batches: This rank's; none where the script has run the passes itself.
        """
        if self._is_settled or sums.terms < 2 or not 0 < abs(sums.plain_total) < math.inf:
            return False
        behaviour = _Behaviour.MEAN
        if sums.doubts:
            behaviour = self._behaviour_on(micro_batches[0], sums) if micro_batches else _Behaviour.UNKNOWN
        plan = self._backend.strategy.plan
        # Micro-batches of a set size give the same result on any number of ranks, whatever their loss is.
        is_split_fixed = plan.is_set("batch.micro_size") if micro_batches else plan.layout.size("data") == 1
        if not is_split_fixed:
            _require_combinable(behaviour, sums)
        self._is_settled = True
        self._backend.losses.adds_up = behaviour is _Behaviour.SUM
        return self._backend.losses.adds_up

    def evaluates_to_sum(self, sums: LossSums, micro: MicroBatch | None) -> bool:
        """Whether an evaluation's losses are to be added up. ``micro`` is this rank's first micro-batch of it."""
        if self._is_settled:
            return self._backend.losses.adds_up
        if self._behaviour_in_evaluation is None and sums.doubts and sums.terms > 1:
            if self._backend.strategy.all_reduce(float(micro is None), "max"):
                borrowed = borrow(self._backend, micro)
                micro = micro or borrowed.filler()
            assert micro is not None
            self._behaviour_in_evaluation = self._behaviour_on(micro, sums)
        return self._behaviour_in_evaluation is _Behaviour.SUM

    def _behaviour_on(self, micro: MicroBatch, sums: LossSums) -> _Behaviour:
        backend = self._backend
        trial = _trial_of(micro)
        if not backend.strategy.sum_over_ranks([float(not trial.whole.is_filler)])[0]:
            return _Behaviour.UNKNOWN
        seeds = Seeds(tuple(backend.random_generators().values()), "loss check")
        outer_seeds = backend.seeds
        try:
            with backend.evaluating(), seeds.remembered():
                results = [self._evaluate(part, seeds) for part in trial]
                again = self._evaluate(trial.whole, seeds.within("again"))
        finally:
            backend.seeds = outer_seeds
        whole, first, second, twice = results
        if not all(math.isfinite(result.total) for result in (*results, again)):
            return _Behaviour.UNKNOWN

        tolerance = _FP32_TOLERANCE if backend.strategy.plan.precision == "fp32" else _HALF_TOLERANCE
        size = sum(abs(result.plain_total) for result in (whole, first, second))
        is_noisy = abs(again.plain_total - whole.plain_total) > tolerance * size
        error_as_sum = max(
            abs(whole.plain_total - first.plain_total - second.plain_total),
            abs(twice.plain_total - 2 * first.plain_total),
        )
        if is_noisy:  # a mean can pass so loose a test by chance, so the backend must have seen a sum too
            is_sum = sums.bare_sums and error_as_sum < _NOISE_TOLERANCE * abs(first.plain_total) * 2
            return _Behaviour.SUM if is_sum else _Behaviour.UNKNOWN
        if error_as_sum < tolerance * size:
            return _Behaviour.SUM
        error_as_mean = max(abs(whole.total - first.total - second.total), abs(twice.total - 2 * first.total))
        size = sum(abs(result.total) for result in (whole, first, second))
        return _Behaviour.MEAN if error_as_mean <= tolerance * size else _Behaviour.NEITHER

    def _evaluate(self, micro: MicroBatch, seeds: Seeds) -> LossSums:
        """The sums over all ranks' ``micro``. Their total is NaN if the function has failed on any."""
        backend = self._backend
        backend.seeds = PassSeeds(seeds)
        fillers = [micro.filler()] * (backend.strategy.plan.parallel.micro_batch_num - 1)
        own = LossSums()
        try:
            with backend.losses.evaluating():
                if backend.needs_fillers:
                    backend.run_micro_batches([micro, *fillers], is_training=False)
                elif not micro.is_filler:
                    backend.run_micro_batches([micro], is_training=False)
                backend.losses.take(into=own)
        except Exception:  # a detection model, for one, returns no losses in eval mode
            own.total = math.nan
        return LossSums(*backend.sum_over_ranks(own.numbers()))


def _trial_of(micro: MicroBatch) -> _Trial:
    """All four are fillers where the batch cannot be cut, or holds a number, which may be a count of its labels."""
    filler = micro.filler()
    no_trial = _Trial(filler, filler, filler, filler)
    if micro.is_filler or tensors_in(micro.values, _is_number):
        return no_trial

    def part(rows: list[int]) -> MicroBatch:
        if not rows:
            return filler
        return replace(micro, values=select(micro.values, rows, micro.rows), rows=len(rows), key=object())

    half = max(micro.rows // 2, 1)
    first_rows = list(range(half))
    try:
        return _Trial(micro, part(first_rows), part(list(range(half, micro.rows))), part(first_rows * 2))
    except CannotSplit:
        return no_trial


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _require_combinable(behaviour: _Behaviour, sums: LossSums) -> None:
    if behaviour is _Behaviour.NEITHER:
        raise DistcoreError(
            "loss_fn returns neither a mean nor a sum over its samples, so the result would depend on the number of "
            f"ranks; {_FIX}. If the samples of a micro-batch are meant to affect each other, set batch.micro_size"
        )
    if behaviour is _Behaviour.UNKNOWN and sums.bare_sums:
        raise DistcoreError(
            "the loss is a sum, which would be taken for a mean, so the result would depend on the number of ranks; "
            f"{_FIX}"
        )
