"""Notice two readers, such as two ranks or two workers, that get the same samples from a stream."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from distcore.training.batching.content import Field, Sketch

#: The samples that it takes to tell the same data with other noise from other data.
ENOUGH = 8
_FEWEST = 4


class Likeness(enum.IntEnum):
    """What two readers' first samples show, from the least worrying to the most."""

    DIFFERENT = 0
    #: Only the first sample is the same: the stream makes its samples up, or it shuffles one dataset as it goes.
    SAME_START = 1
    UNDECIDED = 2
    COPIES = 3


def compare(first: Sequence[Sketch], second: Sequence[Sketch], are_complete: bool) -> Likeness:
    """Every reader draws its first sample with the same random numbers, and the later ones with its own."""
    count = min(len(first), len(second))
    if count and first[0] != second[0]:
        return Likeness.DIFFERENT
    is_varied = any(sample != first[0] for sample in first[1:count])
    if is_varied and first[:count] == second[:count]:
        return Likeness.COPIES
    if count < ENOUGH and not are_complete:
        return Likeness.UNDECIDED
    if not is_varied or count < _FEWEST:
        return Likeness.DIFFERENT
    return Likeness.COPIES if are_aligned(first[1:count], second[1:count]) else Likeness.SAME_START


def are_aligned(first: Sequence[Sketch], second: Sequence[Sketch]) -> bool:
    """Whether these are the same samples but for noise: in some field, each is nearest to its counterpart."""
    for number in range(min(map(len, [*first, *second]), default=0)):
        ours = [sample[number] for sample in first]
        theirs = [sample[number] for sample in second]
        if any(field != ours[0] for field in ours) and all(
            _distance(field, counterpart) <= min(_distance(field, other) for other in theirs) < math.inf
            for field, counterpart in zip(ours, theirs, strict=False)
        ):
            return True
    return False


def _distance(first: Field, second: Field) -> float:
    return math.dist(first, second) if len(first) == len(second) else math.inf
