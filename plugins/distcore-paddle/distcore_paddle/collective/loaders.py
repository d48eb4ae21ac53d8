"""Paddle's DataLoader, as the Engine needs it.

With no workers, a DataLoader still reads ahead in a thread. That moves a stream's state and the random generators past
the batch in hand, and an error in the dataset stalls the loop. So those batches are loaded in the caller's thread.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader, IterableDataset, get_worker_info
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

import distcore


class PaddleLoaders(distcore.Loaders):
    loader_class = DataLoader
    stream_classes = (IterableDataset,)
    get_worker_info = get_worker_info

    def collate(self, samples: list[Any]) -> object:
        return default_collate_fn(samples)

    def convert(self, batch: object) -> object:
        return default_convert_fn(batch)

    def indexed(self, dataset: Any, keys: Collection[list[Any]], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        loader = _loader(dataset, options, batch_sampler=keys)
        if loader.num_workers:
            return _start_workers(loader, seed)
        return (_with_tensors(dataset[key]) for (key,) in keys)

    def stream(self, items: Iterable[Any], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        loader = _loader(_Stream(items), options, batch_size=None)
        return _start_workers(loader, seed) if loader.num_workers else map(_with_tensors, items)


class _Stream(distcore.StreamStandIn, IterableDataset[Any]):
    """DataLoader assumes that a dataset of any other class can be indexed."""


def _loader(dataset: Any, options: dict[str, Any], **batching: Any) -> DataLoader:
    """``pin_memory`` is accepted for scripts that run on several backends. Paddle pins its workers' batches anyway."""
    accepted = {name: value for name, value in options.items() if name != "pin_memory"}
    accepted["collate_fn"] = partial(_with_a_spare_array, options["collate_fn"])
    return DataLoader(dataset, **batching, **accepted)


def _with_a_spare_array(collate: Callable[[Any], object], loaded: object) -> list[object]:
    """Paddle takes a worker's batch that has no array for the end of the data."""
    return [collate(loaded), np.zeros(1, "float32")]


def _start_workers(loader: DataLoader, seed: int) -> Iterator[object]:
    """Paddle draws its workers' seeds from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        return (batch for batch, _ in iter(loader))
    finally:
        np.random.set_state(state)


def _with_tensors(value: object) -> object:
    return paddle.utils.map_structure(_as_tensor, value)


def _as_tensor(value: object) -> object:
    return paddle.Tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value
