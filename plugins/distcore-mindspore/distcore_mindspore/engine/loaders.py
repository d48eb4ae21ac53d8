"""MindSpore's DataLoader, set up so that a resumed job reads and draws what an uninterrupted one would."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import mindspore.dataset
import numpy
from mindspore.dataset.dataloader import DataLoader, IterableDataset

import distcore


def is_stream(dataset: object) -> bool:
    """A ``mindspore.dataset`` pipeline may have ``__getitem__``, but shuffles, maps and batches only when iterated."""
    return isinstance(dataset, IterableDataset | mindspore.dataset.Dataset)


def indexed_loader(
    dataset: Any, indices: Collection[list[int]], seed: int, options: Mapping[str, Any]
) -> Iterable[Any]:
    return _loader(dataset, seed, {"batch_sampler": indices, **options})


def stream_loader(dataset: Any, batch_size: int | None, seed: int, options: Mapping[str, Any]) -> Iterable[Any]:
    if isinstance(dataset, DataLoader):
        raise distcore.DistcoreError("batches() makes the DataLoader; pass loader.dataset, and its options as keywords")
    if isinstance(dataset, mindspore.dataset.Dataset):
        if options.get("num_workers"):
            raise distcore.DistcoreError(
                "a mindspore.dataset pipeline has workers of its own; remove num_workers, and set num_parallel_workers"
            )
        if batch_size is not None and dataset.get_batch_size() != 1:
            raise distcore.DistcoreError(
                "this mindspore.dataset pipeline makes batches already; remove its batch(), or pass batch_size=None"
            )
    if not isinstance(dataset, IterableDataset):
        if options.get("num_workers", 0) > 1:
            raise distcore.DistcoreError(
                "each loader worker would read this whole stream; make it an IterableDataset that shards itself by "
                "get_worker_info(), or pass num_workers=1"
            )
        dataset = _Stream(dataset)
    return _loader(dataset, seed, {"batch_size": batch_size, **options})


def _loader(dataset: Any, seed: int, options: Mapping[str, Any]) -> Iterable[Any]:
    if options.get("in_order") is False:
        raise distcore.DistcoreError("with in_order=False, a checkpoint cannot tell what has been read; remove it")
    loader: Iterable[Any] = DataLoader(dataset, **{"generator": numpy.random.default_rng(seed), **options})
    return loader


class _Stream(IterableDataset[Any]):
    """DataLoader takes anything else for a dataset that can be indexed."""

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        yield from self._samples  # a generator, since DataLoader goes on asking for samples after the last
