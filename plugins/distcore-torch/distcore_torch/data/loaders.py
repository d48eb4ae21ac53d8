"""torch's DataLoader, set up so that a resumed job reads and draws what an uninterrupted one would."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

import distcore
from distcore_torch.data.resumable_loader import ResumableLoader


def indexed_loader(
    dataset: Any, indices: Collection[list[int]], seed: int, options: Mapping[str, Any]
) -> Iterable[Any]:
    return DataLoader(dataset, batch_sampler=indices, **_seeded(options, seed))


def stream_loader(dataset: Any, batch_size: int | None, seed: int, options: Mapping[str, Any]) -> Iterable[Any]:
    if isinstance(dataset, DataLoader):
        raise distcore.DistcoreError("batches() makes the DataLoader; pass loader.dataset, and its options as keywords")
    if not isinstance(dataset, IterableDataset):
        dataset = _Iterable(dataset)
        if options.get("num_workers", 0) > 1:
            raise distcore.DistcoreError(
                "each loader worker would read this whole stream; make it an IterableDataset that shards itself by "
                "get_worker_info(), or pass num_workers=1"
            )
    if options.get("num_workers") and hasattr(dataset, "state_dict"):
        return ResumableLoader(dataset, batch_size, _seeded(options, seed))
    return DataLoader(dataset, batch_size, **_seeded(options, seed))


def _seeded(options: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Without a generator of its own, a DataLoader draws its workers' seed from the one that dropout uses."""
    if options.get("in_order") is False:
        raise distcore.DistcoreError("with in_order=False, a checkpoint cannot tell what has been read; remove it")
    return {"generator": torch.Generator().manual_seed(seed), **options}


class _Iterable(IterableDataset[Any]):
    """DataLoader assumes that any dataset of another class can be indexed."""

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)
