"""Read a distributed checkpoint into tensors that are split in any way. Each rank reads by itself."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, cast

import torch

import distcore
from distcore_torch.checkpoint import internals
from distcore_torch.checkpoint.chunks import Box, Sharded, bytes_of, chunks_of
from distcore_torch.checkpoint.internals import Place
from distcore_torch.checkpoint.writing import METADATA

#: The most that is read at a time where the values must be converted, cut or moved to a device.
_BLOCK_BYTES = 32 * 2**20


class _Read(NamedTuple):
    """One stored chunk's overlap with one of this rank's."""

    place: Place
    dtype: torch.dtype
    #: The stored chunk's shape, and the block of it that is wanted.
    shape: tuple[int, ...]
    box: Box
    target: torch.Tensor


class Reader:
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
                with self._save.open(name) as file:
                    for read in sorted(reads, key=lambda read: (read.place.offset, read.box)):
                        self._read(file, read)

    def _read(self, file: BinaryIO, read: _Read) -> None:
        if read.place.elements_at is None:
            chunk = self._load(file, read.place)
            read.target.copy_(chunk if read.box.sizes == read.shape else chunk[read.box.region])
        else:
            _read_raw(file, read, read.place.offset + read.place.elements_at)

    def _load(self, file: BinaryIO, place: Place) -> Any:
        file.seek(place.offset)
        return internals.torch_load(io.BytesIO(file.read(place.length)), self._save.unpickler)


def _read_raw(file: BinaryIO, read: _Read, elements: int) -> None:
    """The chunk's elements lie in row-major order from that offset on, so only the wanted rows are read."""
    target = read.target
    row_bytes = math.prod(read.shape[1:]) * read.dtype.itemsize
    first_row = read.box.offsets[0] if read.shape else 0
    file.seek(elements + first_row * row_bytes)
    is_plain = type(target) is torch.Tensor and target.is_cpu and target.is_contiguous()
    if is_plain and target.dtype == read.dtype and read.box.sizes[1:] == read.shape[1:]:
        _fill(file, target)
        return
    for rows in torch.atleast_1d(target).split(max(_BLOCK_BYTES // row_bytes, 1)):
        block = torch.empty(len(rows), *read.shape[1:], dtype=read.dtype, device="cpu")
        _fill(file, block)
        rows.copy_(block[(slice(None), *read.box.region[1:])])


def _fill(file: BinaryIO, tensor: torch.Tensor) -> None:
    memory = bytes_of(tensor).numpy().data
    while len(memory):
        count = cast("io.BufferedReader", file).readinto(memory[:_BLOCK_BYTES])
        if not count:
            raise distcore.DistcoreError("a file of tensors ends too soon")
        memory = memory[count:]
