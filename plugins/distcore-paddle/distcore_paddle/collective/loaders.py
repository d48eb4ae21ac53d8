"""Paddle's DataLoader, as ``engine.batches`` needs it.

With no workers, a DataLoader still reads ahead in a thread. That moves a stream's state and the random generators past
the batch in hand, and an error in the dataset stalls the loop. So those batches are collated in the caller's thread.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.io import DataLoader, IterableDataset
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

import distcore


def indexed(dataset: Any, indices: Collection[list[int]], seed: int, options: dict[str, Any]) -> Iterator[object]:
    loader = _loader(dataset, options, batch_sampler=indices)
    if loader.num_workers:
        return _start_workers(loader, seed)
    return _collated(
        ([dataset[index] for index in batch] for batch in indices), loader.collate_fn or default_collate_fn
    )


def stream(dataset: Any, batch_size: int | None, seed: int, options: dict[str, Any]) -> Iterator[object]:
    """A generator, so that the stream's state can still be restored before its first batch is asked for."""
    loader = _loader(dataset, options, batch_size=None)
    if loader.num_workers:
        if not isinstance(dataset, IterableDataset):
            message = "loader workers can read a stream only if it is a paddle.io.IterableDataset"
            hint = "subclass that, and share out the samples with paddle.io.get_worker_info(); or remove num_workers"
            raise distcore.ConfigError(distcore.Finding.error("invalid-value", "num_workers", message, hint))
        yield from _start_workers(_loader(dataset, options, batch_size=batch_size), seed)
    elif batch_size is None:
        yield from _collated(dataset, loader.collate_fn or default_convert_fn)
    else:
        samples = iter(dataset)
        batches = iter(lambda: list(itertools.islice(samples, batch_size)), [])
        yield from _collated(batches, loader.collate_fn or default_collate_fn)


def _loader(dataset: Any, options: dict[str, Any], **batching: Any) -> DataLoader:
    """``pin_memory`` is accepted for scripts that run on several backends. Paddle pins its workers' batches anyway."""
    return DataLoader(dataset, **batching, **{name: value for name, value in options.items() if name != "pin_memory"})


def _start_workers(loader: DataLoader, seed: int) -> Iterator[object]:
    """Paddle draws its workers' seeds from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        return iter(loader)
    finally:
        np.random.set_state(state)


def _collated(batches: Iterable[object], collate: Callable[[Any], object]) -> Iterator[object]:
    for samples in batches:
        yield paddle.utils.map_structure(_as_tensor, collate(samples))


def _as_tensor(value: object) -> object:
    return paddle.to_tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value
