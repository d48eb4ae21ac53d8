"""Read a distributed checkpoint into tensors that are split in any way. Each rank reads by itself."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, cast

import torch

import distcore
from distcore_torch.checkpoint import internals
from distcore_torch.checkpoint.chunks import Box, Sharded, bytes_of, chunks_of
from distcore_torch.checkpoint.internals import Place
from distcore_torch.checkpoint.writing import METADATA

#: The most that is read at a time where the values must be converted, cut or moved to a device.
_BLOCK_BYTES = 32 * 2**20
_THREADS = 4
#: An offset in a file, and the memory to fill from there.
_Span = tuple[int, memoryview]


class _Read(NamedTuple):
    """One stored chunk's overlap with one of this rank's."""

    place: Place
    dtype: torch.dtype
    #: The stored chunk's shape, and the block of it that is wanted.
    shape: tuple[int, ...]
    box: Box
    target: torch.Tensor

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def start(self) -> int:
        """Where the first wanted row is in the file, for a chunk whose elements are stored in row-major order."""
        assert self.place.elements_at is not None
        first_row = self.box.offsets[0] if self.shape else 0
        return self.place.offset + self.place.elements_at + first_row * self.row_bytes

    @property
    def is_in_place(self) -> bool:
        """Whether the file's bytes can go straight into the target's memory."""
        target = self.target
        is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
        has_whole_rows = self.place.elements_at is not None and self.box.sizes[1:] == self.shape[1:]
        return is_plain and has_whole_rows and target.dtype == self.dtype


class Reader:
    """The tensors of one save."""

    def __init__(self, save: distcore.OpenSave) -> None:
        self._save = save
        with save.open(METADATA) as file:
            #: Each tensor by its key; and the other values that torch's own writer has stored.
            self.tensors, self.others = internals.decode_metadata(save.unpickle(file.read()))

    def read_other(self, key: str) -> Any:
        place = self.others[key]
        with self._save.open(place.file) as file:
            return self._load(file, place)

    def read_into(self, targets: Mapping[str, Sharded]) -> None:
        """Fill the targets in place. Only the files that hold a part of them are opened."""
        by_file: dict[str, list[_Read]] = defaultdict(list)
        for key, target in targets.items():
            entry = self.tensors[key]
            for own, values in chunks_of(target).items():
                for stored, place in entry.places:
                    overlap = own.overlap(stored)
                    if overlap is not None:
                        part = values if overlap == own else values[overlap.within(own).region]
                        by_file[place.file].append(
                            _Read(place, entry.dtype, stored.sizes, overlap.within(stored), part)
                        )
        with torch.no_grad():
            for name, reads in by_file.items():
                reads.sort(key=lambda read: (read.place.offset, read.box))
                self._read_in_place(name, [(read.start, _memory_of(read.target)) for read in reads if read.is_in_place])
                converted = [read for read in reads if not read.is_in_place]
                if converted:
                    with self._save.open(name) as file:
                        for read in converted:
                            self._convert(file, read)

    def _read_in_place(self, name: str, spans: Sequence[_Span]) -> None:
        """One thread cannot keep up with memory or a network, so each of a few reads its own stretch of the file."""

        def read(stretch: Sequence[_Span]) -> None:
            with self._save.open(name) as file:
                for start, memory in stretch:
                    file.seek(start)
                    _fill(file, memory)

        total = sum(len(memory) for _, memory in spans)
        stretch_bytes = max(math.ceil(total / _THREADS), _BLOCK_BYTES)
        stretches: dict[int, list[_Span]] = defaultdict(list)
        position = 0
        for start, memory in spans:
            stretches[position // stretch_bytes].append((start, memory))
            position += len(memory)
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, stretches.values()))

    def _convert(self, file: BinaryIO, read: _Read) -> None:
        """Read values that must be unpickled, cut, changed in type or moved to a device."""
        if read.place.elements_at is None:
            chunk = self._load(file, read.place)
            read.target.copy_(chunk if read.box.sizes == read.shape else chunk[read.box.region])
            return
        file.seek(read.start)
        for rows in torch.atleast_1d(read.target).split(max(_BLOCK_BYTES // read.row_bytes, 1)):
            block = torch.empty(len(rows), *read.shape[1:], dtype=read.dtype, device="cpu")
            _fill(file, _memory_of(block))
            rows.copy_(block[(slice(None), *read.box.region[1:])])

    def _load(self, file: BinaryIO, place: Place) -> Any:
        file.seek(place.offset)
        return internals.torch_load(io.BytesIO(file.read(place.length)), self._save.unpickler)


def _memory_of(tensor: torch.Tensor) -> memoryview:
    return bytes_of(tensor).numpy().data


def _fill(file: BinaryIO, memory: memoryview) -> None:
    while len(memory):
        count = cast("io.BufferedReader", file).readinto(memory[:_BLOCK_BYTES])
        if not count:
            raise distcore.DistcoreError("a file of tensors ends too soon")
        memory = memory[count:]
