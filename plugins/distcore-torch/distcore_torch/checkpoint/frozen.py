"""Leave out of a save the frozen weights that still equal what ``pretrained()`` read, and read them from there."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

import distcore
from distcore_torch.checkpoint.chunks import Box, Sharded, bytes_of, chunks_of
from distcore_torch.stored import StoredTensor

if TYPE_CHECKING:
    from distcore_torch.huggingface.files import Checkpoint, PieceReader

#: How a save refers to such weights: ``sources``, and ``tensors`` by name. It is plain data.
References = Mapping[str, Any]
_ROW_WORDS = 1024
_BLOCK_WORDS = 4096 * _ROW_WORDS


class FrozenWeights:
    """It compares values, since an edit through ``.data``, as in merging an adapter, leaves no other trace."""

    def __init__(self, strategy: distcore.Strategy, stored: Mapping[str, StoredTensor]) -> None:
        self._strategy = strategy
        self._stored = stored
        #: For each chunk that was compared with its files, its fingerprint then, and whether it was equal.
        self._compared: dict[tuple[str, Box], tuple[int, bool]] = {}

    @property
    def sources(self) -> list[Checkpoint]:
        return list(dict.fromkeys(_reader(stored).source for stored in self._stored.values()))

    def find(self, model: nn.Module, weights: Mapping[str, Any]) -> References:
        """The weights that a save need not hold. It is a collective, and only the main rank gets the ``sources``."""
        names = [name for name, param in model.named_parameters() if name in self._stored and not param.requires_grad]
        if not names:
            return {"sources": [], "tensors": {}}
        sources = self.sources
        described = []
        dtypes: dict[str, torch.dtype | None] = dict.fromkeys(names)
        with contextlib.suppress(OSError, distcore.DistcoreError):  # if the files are gone, the weights are copied
            if all(source.is_unchanged() for source in sources):
                described = [source.describe() for source in sources] if self._strategy.is_main else []
                dtypes = {name: self._dtype_if_equal(name, weights[name]) for name in names if name in weights}
        by_rank = self._strategy.all_gather(dtypes)
        tensors = {}
        for name in names:
            (dtype, *others) = {answers[name] for answers in by_rank if name in answers} or {None}
            stored = self._stored[name]
            if dtype is not None and not others:
                tensors[name] = {
                    "source": sources.index(_reader(stored).source),
                    "shape": tuple(stored.shape),
                    "dtypes": (*stored.dtypes, dtype),
                    "pieces": _reader(stored).describe(),
                }
        return {"sources": described, "tensors": tensors}

    def _dtype_if_equal(self, name: str, value: Sharded) -> torch.dtype | None:
        stored = self._stored[name]
        if tuple(value.shape) != tuple(stored.shape):
            return None
        for box, chunk in chunks_of(value).items():
            if type(chunk) is not torch.Tensor:
                return None
            fingerprint = _fingerprint(chunk)
            if (name, box) not in self._compared:
                self._compared[name, box] = (
                    fingerprint,
                    torch.equal(chunk.cpu(), stored.read(box.region).to(chunk.dtype)),
                )
            if self._compared[name, box] != (fingerprint, True):
                return None
        return value.dtype

    def forget_comparisons(self) -> None:
        """A load may put back what had been changed."""
        self._compared.clear()


def _reader(stored: StoredTensor) -> PieceReader:
    return cast("PieceReader", stored.reader)


def _fingerprint(tensor: torch.Tensor) -> int:
    """A checksum that is computed on the tensor's device, of the sums of its words by row and by column."""
    memory = bytes_of(tensor)
    words = memory.view(torch.int16) if tensor.itemsize > 1 else memory
    sums = []
    for block in words.split(_BLOCK_WORDS):
        whole_rows = len(block) - len(block) % _ROW_WORDS
        grid = block[:whole_rows].view(-1, _ROW_WORDS).int()
        sums += [grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32), block[whole_rows:].int()]
    return zlib.crc32(torch.cat(sums).cpu().numpy().data)


def resolve(references: References, at_hand: list[Checkpoint]) -> dict[str, StoredTensor]:
    """The tensors that a save refers to. Files that this job has read serve if they are the same, wherever they are."""
    if not references["tensors"]:
        return {}
    from distcore_torch.huggingface.files import Checkpoint, PieceReader

    used = {tensor["source"] for tensor in references["tensors"].values()}
    sources = {index: Checkpoint.find_again(references["sources"][index], at_hand) for index in used}
    return {
        name: StoredTensor(
            torch.Size(tensor["shape"]),
            tensor["dtypes"],
            PieceReader.from_description(sources[tensor["source"]], tensor["pieces"]),
        )
        for name, tensor in references["tensors"].items()
    }
