"""Write and read the safetensors format one tensor at a time. Its library needs all of them in memory to write."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, BinaryIO

from distcore.errors import DistcoreError
from distcore.training.checkpoint.checksums import Bytes

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
#: What the format calls each type, and its size.
_TYPES = {
    "bool": ("BOOL", 1),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"complex{bits}": (f"C{bits}", bits // 8) for bits in (64, 128)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_TYPE_NAMES = {stored: name for name, (stored, _) in _TYPES.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose bytes are fetched only when they are needed."""

    #: The name of its type, such as ``"float32"`` or ``"bfloat16"``.
    dtype: str
    shape: tuple[int, ...]
    #: Returns its elements in C's order, as a flat buffer of bytes.
    read: Callable[[], Bytes]

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.dtype

    def copied(self) -> LazyTensor:
        """A copy of its present values, for a save in the background."""
        content = bytes(self.read())
        return replace(self, read=lambda: content)


@dataclass(frozen=True)
class TensorFile:
    """The content of a safetensors file."""

    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, file: BinaryIO) -> TensorFile:
        """Read the header. The tensors can be read for as long as ``file`` is open."""
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))

        def read(start: int, end: int) -> bytes:
            file.seek(_LENGTH_BYTES + length + start)
            return file.read(end - start)

        metadata = entries.pop(_METADATA, {})
        tensors = {
            name: LazyTensor(_TYPE_NAMES[entry["dtype"]], tuple(entry["shape"]), partial(read, *entry["data_offsets"]))
            for name, entry in entries.items()
        }
        return cls(tensors, metadata)

    def parts(self) -> Iterator[Bytes]:
        """The file's bytes, with one tensor in memory at a time."""
        for name, tensor in self.tensors.items():
            if tensor.dtype not in _TYPES:
                raise DistcoreError(f"safetensors cannot hold {name}, of the type {tensor.dtype}")
        widest_first = sorted(self.tensors.items(), key=lambda item: -_TYPES[item[1].dtype][1])  # each stays aligned
        entries: dict[str, Any] = {_METADATA: dict(self.metadata)} if self.metadata else {}
        end = 0
        for name, tensor in widest_first:
            stored_type, size = _TYPES[tensor.dtype]
            start = end
            end += size * math.prod(tensor.shape)
            entries[name] = {"dtype": stored_type, "shape": list(tensor.shape), "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % _LENGTH_BYTES)
        yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
        for _, tensor in widest_first:
            yield tensor.read()
