"""Tell samples apart by a few of their values, whatever they are made of."""

from __future__ import annotations

import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: Some numbers that stand for one tensor, text or list in a sample.
Field = Sequence[float]
Sketch = list[Field]

_VALUES = 32
_FIELDS = 32
_DEPTH = 6


def sketch(sample: object) -> Sketch:
    """The sample's fields. Checkpoints store digests of these, so a change here is a change to their format."""
    fields: Sketch = []
    for field in _fields_in(sample, _DEPTH):
        fields.append(field)
        if len(fields) == _FIELDS:
            break
    return fields


def field_digest(field: Field) -> int:
    """Fractions are rounded, since two machines may compute them a little differently."""
    words = [str(value) if value % 1 == 0 else f"{value:.4g}" for value in field]
    return zlib.crc32(" ".join(words).encode())


def digest_of_sketch(fields: Sketch) -> int:
    return zlib.crc32(repr([field_digest(field) for field in fields]).encode())


def digest(*samples: object) -> int:
    return digest_of_sketch([field for sample in samples for field in sketch(sample)])


class LazyDigest:
    """The digest of some samples. Only a save needs it, so it is computed on first use, or when it is pickled."""

    def __init__(self, *samples: object) -> None:
        self._samples = samples
        self._digest: int | None = None

    def __int__(self) -> int:
        if self._digest is None:
            self._digest = digest(*self._samples)
        return self._digest

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def _fields_in(value: Any, depth: int) -> Iterator[Field]:
    if isinstance(value, int | float):
        yield [value]
    elif isinstance(value, str):
        text = os.path.basename(value) if os.path.isabs(value) else value  # the files may be elsewhere on each node
        yield [zlib.crc32(text.encode(errors="replace"))]
    elif isinstance(value, bytes):
        yield [zlib.crc32(value)]
    elif hasattr(value, "shape") and hasattr(value, "tolist"):
        yield _array_field(value)
    elif hasattr(value, "tobytes"):  # an image
        yield [zlib.crc32(value.tobytes())]
    elif not depth:
        return
    elif isinstance(value, list | tuple):
        if len(value) > _FIELDS and isinstance(value[0], int | float):
            yield _numbers([len(value), *value[:: len(value) // _VALUES | 1], *value[:8], *value[-8:]])
        else:
            for inner in value:
                yield from _fields_in(inner, depth - 1)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _fields_in(value[key], depth - 1)
    elif hasattr(value, "__dict__") and not isinstance(value, type):
        yield from _fields_in(vars(value), depth - 1)


def _array_field(array: Any) -> Field:
    shape = [int(size) for size in array.shape]
    try:
        flat = array.reshape([-1])
        if flat.shape[0] <= _VALUES:
            return _numbers([*shape, *flat.tolist()])
        # The ends are included for padded rows, which may have little else.
        spread = flat[:: flat.shape[0] // _VALUES | 1]
        return _numbers([*shape, *spread.tolist(), *flat[:8].tolist(), *flat[-8:].tolist()])
    except Exception:  # sparse and nested tensors, among others, have no flat form
        return shape


def _numbers(values: list[Any]) -> Field:
    if isinstance(values[-1], int | float):
        return [value for value in values if isinstance(value, int | float)]
    return [zlib.crc32(repr([value for value in values if isinstance(value, str | bytes | numbers.Number)]).encode())]
