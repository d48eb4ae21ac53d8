"""Carry a script's edits of the weights, such as a clamp, over to the master weights, which would overwrite them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from distcore_deepspeed.internals.slices import Master

_ROW = 256
#: The elements that are compared at a time, which bounds the extra memory.
_CHUNK = 2**24


class Edits:
    """It looks at the values, since an edit through ``.data`` leaves no other trace."""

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
    """Each row's sum of bits, which the smallest edit changes; and its sum of values, which a change of sign does."""
    end = len(weights) - len(weights) % _ROW
    rows = weights[:end].view(-1, _ROW)
    sums = rows.view(torch.int16).sum(1, dtype=torch.int16), rows.sum(1).view(torch.int16)
    return torch.cat([*sums, weights[end:].view(torch.int16)])
