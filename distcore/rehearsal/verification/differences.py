"""Measure how far apart two runs are, and decide whether rounding can explain it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from distcore.rehearsal.verification.trace import Samples, StepKey, Trace, Weight

Quantity = Literal["first weights", "samples", "loss", "gradient norm", "learning rate", "weights"]
#: The relative differences that always pass. That of a weight is relative to how far training has moved it.
FLOORS: Mapping[str, Mapping[Quantity, float]] = {
    "fp32": {"first weights": 1e-5, "samples": 1e-4, "loss": 1e-5, "gradient norm": 1e-4, "weights": 2e-3},
    "fp16": {"first weights": 2e-3, "samples": 5e-3, "loss": 1e-3, "gradient norm": 5e-3, "weights": 2e-2},
    "bf16": {"first weights": 1e-2, "samples": 2e-2, "loss": 5e-3, "gradient norm": 2e-2, "weights": 5e-2},
}
#: The host computes it, alike in every precision. In its first steps, a long schedule changes it by hardly more.
_FLOOR_OF_A_RATE = 1e-12
#: How many times the difference that a perturbation makes is still taken for rounding.
_MARGIN = 5
#: A weight that hardly moves is compared by its size instead, of which this much is lost when it is stored.
_ROUNDING_OF_A_WEIGHT = 1e-4


@dataclass(frozen=True)
class Difference:
    """One quantity in two runs."""

    quantity: Quantity
    #: Relative, and infinite where the two have nothing in common.
    size: float
    step: StepKey
    weight: Weight | None = None
    values: tuple[float, float] | None = None


def differences(expected: Trace, found: Trace, with_buffers: bool = False) -> Iterator[Difference]:
    """Everything that both runs have, in the order in which it came about.

    Buffers, such as batch normalisation's statistics, follow a rank's own micro-batches, and so depend on the layout.
    """
    keys = [key for key in expected.steps if key in found.steps]
    if not keys:
        return
    weights = [weight for weight in expected.last_weights if with_buffers or weight in expected.parameters]
    for weight in weights:
        if weight in expected.first_weights and weight in found.first_weights:
            first = expected.first_weights[weight]
            size = _ratio(_distance(first, found.first_weights[weight]), math.hypot(*first))
            yield Difference("first weights", size, keys[0], weight)

    for key in keys:
        own = expected.steps[key]
        other = found.steps[key]
        # A loss may pass through zero, so it is measured against the largest that its Engine has had until then.
        losses = [abs(expected.steps[earlier].loss) for earlier in expected.steps if earlier.engine == key.engine]
        largest = max(filter(math.isfinite, losses[: _position(expected, key) + 2]), default=0.0)
        loss = _ratio(_gap(own.loss, other.loss), largest)
        if loss > FLOORS["fp32"]["loss"]:  # with the same loss, they differ in what does not count, such as padding
            yield Difference("samples", _of_samples(own.samples, other.samples), key)
        yield Difference("loss", loss, key, values=(own.loss, other.loss))
        norm = _ratio(_gap(own.grad_norm, other.grad_norm), abs(own.grad_norm))
        yield Difference("gradient norm", norm, key, values=(own.grad_norm, other.grad_norm))
        rate = _ratio(_gap(own.rate, other.rate), max(abs(own.rate), abs(other.rate)))
        yield Difference("learning rate", rate, key, values=(own.rate, other.rate))

    if found.last_weights:
        sizes = {weight: _of_weight(weight, expected, found) for weight in weights}
        for weight in sorted(sizes, key=lambda weight: -sizes[weight]):
            yield Difference("weights", sizes[weight], keys[-1], weight)


def _position(trace: Trace, key: StepKey) -> int:
    return [other for other in trace.steps if other.engine == key.engine].index(key)


def _of_samples(expected: Samples, found: Samples) -> float:
    if expected.checksum != found.checksum:
        return math.inf
    spread = max(abs(own - other) for own, other in zip(expected.projections, found.projections, strict=True))
    return _ratio(spread, math.sqrt(expected.squares))


def _of_weight(weight: Weight, expected: Trace, found: Trace) -> float:
    """How differently the two runs have moved a weight. A restarted run has no first weights of its own."""
    last = expected.last_weights[weight]
    first = expected.first_weights.get(weight, last)
    found_first = found.first_weights.get(weight, first)
    found_last = found.last_weights.get(weight, [])
    if not len(first) == len(last) == len(found_first) == len(found_last):
        return math.inf
    moved = [end - start for start, end in zip(first, last, strict=True)]
    found_moved = [end - start for start, end in zip(found_first, found_last, strict=True)]
    return _ratio(_distance(moved, found_moved), math.hypot(*moved) + _ROUNDING_OF_A_WEIGHT * math.hypot(*last))


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return math.hypot(*map(_gap, first, second)) if len(first) == len(second) else math.inf


def _gap(first: float, second: float) -> float:
    """Two numbers that are not finite count as the same, since both steps are then skipped."""
    if math.isfinite(first) and math.isfinite(second):
        return abs(first - second)
    return math.inf if math.isfinite(first) or math.isfinite(second) else 0.0


def _ratio(gap: float, scale: float) -> float:
    if gap == 0:
        return 0.0
    return gap / scale if 0 < scale < math.inf else math.inf


@dataclass(frozen=True)
class Tolerance:
    """The floors, widened by what a perturbation of the size of rounding did to the same script."""

    floors: Mapping[Quantity, float]
    rounding: Sequence[Difference] = ()

    def limit(self, difference: Difference) -> float:
        if difference.quantity == "weights":
            alike = [known for known in self.rounding if known.quantity == "weights"]
            estimates = [known.size for known in alike if known.weight == difference.weight]
            # One rounded value may switch a unit off in either run, so no weight is held to less than most are.
            if alike:
                estimates.append(statistics.median_high(known.size for known in alike))
        elif difference.quantity == "first weights":
            estimates = []
        else:
            alike = [known for known in self.rounding if known.quantity == difference.quantity]
            estimates = [known.size for known in alike if known.step.number <= difference.step.number + 1]
        floor = _FLOOR_OF_A_RATE if difference.quantity == "learning rate" else self.floors[difference.quantity]
        return max([floor, *(_MARGIN * size for size in estimates if math.isfinite(size))])

    def first_beyond(self, found: Sequence[Difference]) -> Difference | None:
        return next((difference for difference in found if difference.size > self.limit(difference)), None)
