"""A few numbers that stand for a tensor, so that ranks can compare tensors without sending them.

The arrays here are the framework's own or NumPy's, which share every operation that is used.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

#: The sums of a tensor's elements at each position modulo ``_COLUMNS``, and then its norm.
Summary = tuple[float, ...]

#: A prime, since many an update sums to zero over a whole row or column of its matrix.
_COLUMNS = 13
_WIDE_ROW = 64 * _COLUMNS
_FP32_ROUNDING = 2.0**-23
#: No optimizer in use moves a weight by less than this share of its rate times its gradient, where that is below 1.
_LEAST_GAIN = 1e-4
_LEAST_UPDATE = 1e-12
#: A higher rate may be that of an optimizer that finds its own step size, starting from a tiny one.
_HIGHEST_RATE = 1e-2


def summarize(chunks: Iterable[Any]) -> Summary:
    """Summarize a tensor from its ``Backend.value_chunks``. Summaries are about as far apart as their tensors."""
    sums = [0.0] * _COLUMNS
    square = 0.0
    for chunk in chunks:
        square += float(chunk @ chunk)
        for row in _column_sums(chunk):
            for column, value in enumerate(row.tolist()):
                sums[column] += value
    return (*sums, math.sqrt(square))


def _column_sums(vector: Any) -> Iterator[Any]:
    """Vectors of at most ``_COLUMNS`` numbers, which add up to those sums. Wide rows are summed much faster."""
    for width in (_WIDE_ROW, _COLUMNS):
        size = vector.shape[0] - vector.shape[0] % width
        if size:
            yield vector[:size].reshape([-1, width]).sum(0).reshape([-1, _COLUMNS]).sum(0)
        if size == vector.shape[0]:
            return
        vector = vector[size:]
    yield vector


def checksum(value: object) -> int:
    """A number that is equal on ranks whose summaries are, including those that hold NaN."""
    return zlib.crc32(repr(value).encode())


def are_close(first: Summary, second: Summary, roundings: float, slack: float = 0.0) -> bool:
    """Whether they differ by no more than that many roundings in fp32, plus ``slack``."""
    if repr(first) == repr(second):
        return True
    distance = math.dist(first, second)
    return math.isfinite(distance) and distance <= roundings * _FP32_ROUNDING * math.hypot(*first) + slack


def must_move(weight_chunks: Iterable[Any], gradient_chunks: Iterable[Any], rate: float) -> bool:
    """Whether some element's update is too large to be rounded away, whichever optimizer makes it."""
    for weight, gradient in zip(weight_chunks, gradient_chunks, strict=False):  # a sparse gradient has none
        update = abs(gradient).clip(max=1.0) * (min(rate, _HIGHEST_RATE) * _LEAST_GAIN)
        if (update > abs(weight) * _FP32_ROUNDING + _LEAST_UPDATE).any():
            return True
    return False
