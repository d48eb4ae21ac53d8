"""The numbers that the ranks add up in a step's one exchange."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distcore.errors import DistcoreError
from distcore.training.workers import Workers

#: For a relative variance. It is above the square of fp32's rounding, in which class weights are added up.
_TOLERANCE = 1e-11
_FIX = "return (sum of the losses, number of labels that count) instead"


def sum_groups(add_up: Callable[[Sequence[float]], Sequence[float]], *groups: Sequence[float]) -> list[Sequence[float]]:
    """Add up several lists of numbers over the ranks with one call of ``add_up``."""
    sums = add_up([number for group in groups for number in group])
    edges = itertools.accumulate(map(len, groups), initial=0)
    return [sums[start:stop] for start, stop in itertools.pairwise(edges)]


@dataclass
class LossSums:
    """Sums over micro-batches: this rank's or, after the exchange, the whole job's."""

    total: float = 0.0
    weight: float = 0.0
    samples: float = 0.0
    #: Each ``Mean.other_count``, and its square over the weight. They show whether it is in proportion to the weight.
    other_counts: float = 0.0
    other_squares: float = 0.0
    #: The weight of the means that are weighed by their samples, and how far the others' weights are from that.
    weight_in_samples: float = 0.0
    weight_beyond_samples: float = 0.0
    #: The micro-batches whose loss is a sum over their samples, and the others whose loss is not zero.
    summed_losses: float = 0.0
    averaged_losses: float = 0.0
    #: Of the divisors that may be a constant: how many there are, their sum, and that of their squares.
    doubts: float = 0.0
    doubtful_divisors: float = 0.0
    doubtful_squares: float = 0.0

    def add_doubtful_divisors(self, divisors: Sequence[float]) -> None:
        for divisor in divisors:
            self.doubts += 1
            self.doubtful_divisors += divisor
            self.doubtful_squares += divisor**2

    def numbers(self) -> list[float]:
        return list(vars(self).values())

    @property
    def divisor(self) -> float:
        """What makes the total the loss of the whole batch."""
        return 1.0 if self.summed_losses else self.weight

    def loss(self, of_no_weight: float) -> float:
        return self.total / self.divisor if self.weight else of_no_weight

    def require_exact(self) -> None:
        """Refuse means that no weights can combine into the loss of the whole batch."""
        if self.summed_losses and self.averaged_losses:
            raise DistcoreError(
                "loss_fn returns a sum for some micro-batches and a mean for others, "
                f"so the result would depend on how the batch is split; {_FIX}"
            )
        variance = self.other_squares * self.weight - self.other_counts**2
        if variance > _TOLERANCE * (self.weight**2 + self.other_counts**2):
            raise DistcoreError(
                "loss_fn returns a mean, but its micro-batches have different shares of padded or weighted labels, "
                f"so the result would depend on how the batch is split; {_FIX}"
            )
        if self.doubts > 1 and math.isclose(self.doubtful_squares * self.doubts, self.doubtful_divisors**2):
            raise DistcoreError(
                f"loss_fn divides a masked sum by {self.doubtful_divisors / self.doubts:g} in every micro-batch. If "
                f"that is a constant, the result would depend on the number of ranks; set batch.micro_size, or {_FIX}"
            )
        if self.weight_in_samples and self.weight_beyond_samples:
            raise DistcoreError(
                "loss_fn returns a mean over labels for some micro-batches and a mean over samples for others, "
                f"so the result would depend on how the batch is split; {_FIX}"
            )


@dataclass
class LoggedSum:
    """A value that the loss function has logged, times its micro-batch's samples, summed."""

    total: float = 0.0
    samples: float = 0.0


@dataclass
class LoggedValues:
    """What ``engine.log`` has been given and nobody has reported yet."""

    values: dict[str, float] = field(default_factory=dict)
    #: The names that any rank's loss function has logged so far. Each has a place in the step's exchange.
    _names: list[str] = field(default_factory=list)

    def numbers(self, own: Mapping[str, LoggedSum]) -> list[float]:
        """What this rank adds to the exchange. The first number says whether it has a name with no place yet."""
        numbers = [float(not own.keys() <= set(self._names))]
        for name in self._names:
            logged = own.get(name, LoggedSum())
            numbers += [logged.total, logged.samples]
        return numbers

    def add_means(self, workers: Workers, own: Mapping[str, LoggedSum], sums: Sequence[float]) -> None:
        """Take the means from the sums of ``numbers``. A new name costs one more exchange, in its first step."""
        if sums[0]:
            self._names = sorted(set(self._names).union(*workers.all_gather(set(own))))
            sums = workers.sum_over_ranks(self.numbers(own))
        for name, total, samples in zip(self._names, sums[1::2], sums[2::2], strict=True):
            if samples:
                self.values[name] = total / samples

    def take(self) -> dict[str, float]:
        values = self.values
        self.values = {}
        return values
