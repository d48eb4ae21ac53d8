"""MindSpore's DataLoader, as the Engine needs it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import mindspore.dataset
import numpy
from mindspore.dataset.dataloader import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

import distcore


class MindSporeLoaders(distcore.Loaders):
    loader_class = DataLoader
    #: A ``mindspore.dataset`` pipeline may have ``__getitem__``, but shuffles and maps only when iterated over.
    stream_classes = (IterableDataset, mindspore.dataset.Dataset)
    get_worker_info = get_worker_info

    def check_stream(self, dataset: Any, is_batched: bool, workers: int) -> None:
        super().check_stream(dataset, is_batched, workers)
        if not isinstance(dataset, mindspore.dataset.Dataset):
            return
        if workers:
            raise distcore.DistcoreError(
                "a mindspore.dataset pipeline has workers of its own; remove num_workers, and set num_parallel_workers"
            )
        if not is_batched and dataset.get_batch_size() != 1:
            raise distcore.DistcoreError(
                "this mindspore.dataset pipeline makes batches already; remove its batch(), or pass batch_size=None"
            )

    def collate(self, samples: list[Any]) -> object:
        return default_collate(samples)

    def convert(self, batch: object) -> object:
        return default_convert(batch)

    def indexed(self, dataset: Any, keys: Collection[list[Any]], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        return _loader(dataset, seed, {"batch_sampler": keys, **options})

    def stream(self, items: Iterable[Any], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        return _loader(_Stream(items), seed, {"batch_size": None, **options})


def _loader(dataset: Any, seed: int, options: dict[str, Any]) -> Iterable[Any]:
    loader: Iterable[Any] = DataLoader(dataset, **{"generator": numpy.random.default_rng(seed), **options})
    return loader


class _Stream(distcore.StreamStandIn, IterableDataset[Any]):
    """DataLoader assumes that a dataset of any other class can be indexed."""
