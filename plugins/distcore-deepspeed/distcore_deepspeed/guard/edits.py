"""Carry a script's edits of the weights, such as a clamp, over to the master weights, which would overwrite them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from distcore_deepspeed.internals.slices import Master

#: The 64-bit words in a row of a fingerprint. It is a prime, so that no layer's shape lines up with it.
_ROW = 8191
#: A CPU prefetches from this many places at once, and takes twice as long to sum a column of more rows.
_STREAMS = 32
#: The elements that are compared at a time, which bounds the extra memory.
_CHUNK = 2**24


class WeightEditTracker:
    """Copies a script's edits of the weights to ZeRO's master weights.

    It compares values, because an edit through ``.data`` leaves no other trace.
    """

    def __init__(self, masters: Sequence[Master], is_sharded: bool) -> None:
        #: Each parameter's memory, which the script replaces by assigning to ``.data``. ``Shards`` watches stage 3's.
        self._homes = {
            parameter: parameter.data
            for master in masters
            for parameter in master.slices
            if not is_sharded and parameter is not master.tensor
        }
        self._pairs = [
            (master.weights.data, master.tensor.data, master.is_flat)
            for master in masters
            if master.weights is not None and master.weights.data_ptr() != master.tensor.data_ptr()
        ]
        self.note_weights()

    def note_weights(self) -> None:
        """Call it when the weights and the master weights agree."""
        self._fingerprints = [_fingerprint(weights) if is_flat else None for weights, _, is_flat in self._pairs]

    def keep(self) -> None:
        for parameter, home in self._homes.items():
            if parameter.data_ptr() != home.data_ptr():
                parameter.data = home.copy_(parameter.data)
        for (weights, master, _), before in zip(self._pairs, self._fingerprints, strict=True):
            # The fingerprint saves a copy to an offloaded master, and spares what was written to the master itself.
            if before is None or not torch.equal(before, _fingerprint(weights)):
                for edited, exact in zip(weights.view(-1).split(_CHUNK), master.view(-1).split(_CHUNK), strict=True):
                    moved = edited.to(exact.device)
                    exact.copy_(torch.where(moved == exact.to(moved.dtype), exact, moved))


def _fingerprint(weights: torch.Tensor) -> torch.Tensor:
    """The bits in rows, summed by column in one pass. Only changes that are whole rows apart could cancel out."""
    halves = weights.view(torch.int16)
    row = 4 * _ROW
    start = -halves.storage_offset() % 4  # a partition need not begin at a word of its buffer
    end = start + max(len(halves) - start, 0) // row * row
    if end == start:
        return halves.clone()
    sums = _column_sums(halves[start:end].view(torch.int64).view(-1, _ROW))
    return torch.cat([halves[:start], sums.view(torch.int16), halves[end:]])


def _column_sums(rows: torch.Tensor) -> torch.Tensor:
    depth = len(rows) // _STREAMS
    folded = rows[: _STREAMS * depth].view(_STREAMS, depth, _ROW).sum(0)
    return folded.sum(0) + rows[_STREAMS * depth :].sum(0)
