"""torch's DataLoader, as the Engine needs it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

import distcore


class TorchLoaders(distcore.Loaders):
    loader_class = DataLoader
    stream_classes = (IterableDataset,)
    get_worker_info = get_worker_info

    def collate(self, samples: list[Any]) -> object:
        return default_collate(samples)

    def convert(self, batch: object) -> object:
        return default_convert(batch)

    def indexed(self, dataset: Any, keys: Collection[list[Any]], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        return DataLoader(dataset, batch_sampler=keys, **_seeded(options, seed))

    def stream(self, items: Iterable[Any], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        return DataLoader(_Stream(items), batch_size=None, **_seeded(options, seed))


def _seeded(options: dict[str, Any], seed: int) -> dict[str, Any]:
    """Without a generator of its own, a DataLoader draws its workers' seed from the script's."""
    return {"generator": torch.Generator().manual_seed(seed), **options}


class _Stream(distcore.StreamStandIn, IterableDataset[Any]):
    """DataLoader assumes that a dataset of any other class can be indexed."""
