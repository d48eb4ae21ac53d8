"""A record of every allocation on the simulated device, from which its peak is worked out afterwards."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import torch

PARTS = ("parameters", "gradients", "optimizer", "activations", "communication")
#: CUDA's caching allocator rounds every request up to this.
_BLOCK_BYTES = 512


@dataclass(eq=False)
class _Allocation:
    #: What it is used for may become known only later, as when it turns out to be a parameter's gradient.
    part: str
    size: int = 0


class Ledger:
    """The storages that stand for memory on the device, and every change in their sizes."""

    def __init__(self) -> None:
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._live

    def add(self, storage: torch.UntypedStorage, part: str) -> None:
        """Start counting a storage, unless it is counted already."""
        if storage not in self:
            self._live[id(storage)] = _Allocation(part)
            weakref.finalize(storage, self._free, id(storage))
        self.note_size(storage)

    def note_size(self, storage: torch.UntypedStorage) -> None:
        if storage in self:
            self._resize(self._live[id(storage)], math.ceil(storage.nbytes() / _BLOCK_BYTES) * _BLOCK_BYTES)

    def assign(self, storage: torch.UntypedStorage, part: str) -> None:
        if storage in self:
            self._live[id(storage)].part = part

    def part_of(self, storage: torch.UntypedStorage) -> str | None:
        return self._live[id(storage)].part if storage in self else None

    def move_to_host(self, storage: torch.UntypedStorage) -> None:
        self._free(id(storage))

    def _free(self, key: int) -> None:
        if key in self._live:
            self._resize(self._live.pop(key), 0)

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append((allocation, size - allocation.size))
            allocation.size = size

    def parts_at_peak(self) -> dict[str, int]:
        parts = dict.fromkeys(PARTS, 0)
        at_peak = dict(parts)
        total = 0
        peak = 0
        for allocation, change in list(self._changes):
            parts[allocation.part] += change
            total += change
            if total > peak:
                at_peak = dict(parts)
                peak = total
        return at_peak
