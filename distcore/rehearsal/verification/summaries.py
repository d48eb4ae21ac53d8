"""Reduce batches and weights to a few numbers that keep their differences. Only a rank imports this, and NumPy."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from distcore.rehearsal.verification.trace import Samples

#: A prime, so that no row length lines up with it and lets errors cancel.
_FOLDED_LENGTH = 1021
_DEEPEST_NESTING = 6
_SIGNS = numpy.random.default_rng(0).choice([-1.0, 1.0], (len(Samples().projections), _FOLDED_LENGTH))


def fold(array: Any) -> list[float]:
    """Add up a tensor's slices of a fixed length. That is linear, so the fold of a change is the change of the fold."""
    values = numpy.ravel(array.real)
    whole = len(values) - len(values) % _FOLDED_LENGTH
    folded = values[:whole].reshape(-1, _FOLDED_LENGTH).sum(axis=0, dtype=numpy.float64)
    folded[: len(values) - whole] += values[whole:]
    return list(folded[: len(values)].tolist())


def summarise(batch: object, is_tensor: Callable[[object], bool], to_numpy: Callable[[Any], Any]) -> Samples:
    summary = Samples()
    for leaf in _leaves(batch, is_tensor, _DEEPEST_NESTING):
        if isinstance(leaf, str):
            summary += Samples(checksum=zlib.crc32(leaf.encode(errors="replace")))
        else:
            values: Any = to_numpy(leaf) if is_tensor(leaf) else leaf
            summary += _of_array(numpy.atleast_1d(values))
    return summary


def _of_array(array: Any) -> Samples:
    if array.dtype.kind in "iub":
        return Samples(checksum=sum(zlib.crc32(numpy.ascontiguousarray(row).tobytes()) for row in array))
    if array.dtype.kind not in "fc":
        return Samples()
    values = numpy.nan_to_num(array.real.astype(numpy.float64), posinf=0.0, neginf=0.0)
    folded = fold(values.sum(axis=0))
    projections = _SIGNS[:, : len(folded)] @ folded
    return Samples(projections=tuple(projections.tolist()), squares=float(numpy.square(values).sum()))


def _leaves(value: object, is_tensor: Callable[[object], bool], depth: int) -> Iterator[object]:
    """The tensors, arrays, numbers and strings in a batch, which may be any object that a collator made."""
    if is_tensor(value) or isinstance(value, str | int | float | numpy.ndarray | numpy.generic):
        yield value
        return
    if depth == 0 or callable(value):
        return
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    for part in parts:
        yield from _leaves(part, is_tensor, depth - 1)
