"""Batches as Paddle Datasets, which are all that its heter and gpubox trainers read."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from paddle.distributed.fleet.dataset import DatasetBase
from paddle.static import Variable

#: An array for each of the model's inputs, by name.
Batch = Mapping[str, Any]
_BATCHES_IN_A_FILE = 1000


def size_of(batch: Batch) -> int:
    """The number of samples, each of which may have several rows of a LoD tensor."""
    first = next(iter(batch.values()))
    offsets = first.lod() if hasattr(first, "lod") else ()
    return len(offsets[0]) - 1 if offsets else len(np.asarray(first))


def as_datasets(
    batches: Iterable[Batch], inputs: Sequence[Variable], dataset_class: type[DatasetBase]
) -> Iterator[tuple[DatasetBase, int]]:
    """A Dataset and its number of batches, for each run of batches of one size. Each is valid until the next."""
    ragged = [variable.name for variable in inputs if variable.lod_level]
    if ragged:
        raise TypeError(f"the input {ragged[0]} has rows of varying length; in this mode, pass a QueueDataset")
    variables: list[Any] = list(inputs)  # Paddle annotates these as Tensors
    with tempfile.TemporaryDirectory(prefix="distcore-") as folder:
        path = os.path.join(folder, "samples")
        for size, run in itertools.groupby(batches, size_of):
            if size == 0:
                continue
            while count := _write(path, itertools.islice(run, _BATCHES_IN_A_FILE), inputs, size):
                dataset = dataset_class()
                dataset.init(batch_size=size, thread_num=1, use_var=variables, pipe_command="cat")
                dataset.set_filelist([path])
                yield dataset, count


def _write(path: str, batches: Iterable[Batch], inputs: Sequence[Variable], size: int) -> int:
    """Write a line for each sample, with each input's length and values. Return the number of batches."""
    count = 0
    with open(path, "w", encoding="ascii") as file:
        for batch in batches:
            count += 1
            for sample in zip(*(_rows(batch, variable, size) for variable in inputs), strict=True):
                print(*(f"{len(values)} {' '.join(map(str, values))}" for values in sample), file=file)
    return count


def _rows(batch: Batch, variable: Variable, size: int) -> list[list[float]]:
    if variable.name not in batch:
        raise ValueError(f"a batch has {', '.join(batch)}, but not the input {variable.name}")
    array = np.asarray(batch[variable.name])
    shape = (size, *variable.shape[1:])
    if array.shape != shape:
        raise ValueError(f"the input {variable.name} must have the shape {shape}, not {array.shape}")
    rows: list[list[float]] = array.reshape(size, -1).tolist()
    return rows
