"""torch's DataLoader, as the Engine needs it."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

import distcore


class TorchLoaders(distcore.Loaders):
    loader_class = DataLoader
    stream_classes = (IterableDataset,)
    get_worker_info = get_worker_info

    def collate(self, samples: list[Any]) -> object:
        return default_collate(samples)

    def collate_in_bulk(self, dataset: Any, indices: list[int]) -> object | None:
        """A subclass of either dataset or tensor may load its samples in another way."""
        if type(dataset) is Subset:
            return self.collate_in_bulk(dataset.dataset, [int(dataset.indices[index]) for index in indices])
        if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
            return None
        rows = torch.frombuffer(array("q", indices), dtype=torch.int64)
        return [tensor[rows].contiguous() for tensor in dataset.tensors]

    def convert(self, batch: object) -> object:
        return default_convert(batch)

    def indexed(self, dataset: Any, keys: Collection[list[Any]], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        loader = DataLoader(dataset, batch_sampler=keys, **_seeded(options, seed))
        return loader if _has_work(loader) else (dataset[key] for (key,) in keys)

    def stream(self, items: Iterable[Any], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        loader = DataLoader(_Stream(items), batch_size=None, **_seeded(options, seed))
        return loader if _has_work(loader) else items


def _is_plain(tensor: object) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _has_work(loader: DataLoader[Any]) -> bool:
    """With no workers and nothing to pin, a DataLoader would only add its own time to each batch."""
    return bool(loader.num_workers or loader.pin_memory)


def _seeded(options: dict[str, Any], seed: int) -> dict[str, Any]:
    """Without a generator of its own, a DataLoader draws its workers' seed from the script's."""
    return {"generator": torch.Generator().manual_seed(seed), **options}


class _Stream(distcore.StreamStandIn, IterableDataset[Any]):
    """DataLoader assumes that a dataset of any other class can be indexed."""
