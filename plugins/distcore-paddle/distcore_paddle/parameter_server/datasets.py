"""Batches as Paddle Datasets, which are all that its heter and gpubox trainers read."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from distcore_paddle.parameter_server.trainer import Batch

_BATCHES_IN_A_FILE = 1000


def size_of(batch: Batch) -> int:
    """The number of samples, each of which may have several rows of a LoD tensor."""
    first = next(iter(batch.values()))
    offsets = first.lod() if hasattr(first, "lod") else ()
    return len(offsets[0]) - 1 if offsets else len(np.asarray(first))


def as_datasets(batches: Iterable[Batch], inputs: Sequence[Any], dataset_class: Any) -> Iterator[Any]:
    """A Dataset for each run of batches of one size. Each lasts until the next is asked for."""
    if ragged := [variable.name for variable in inputs if variable.lod_level]:
        raise TypeError(f"the input {ragged[0]} has rows of varying length; in this mode, pass a QueueDataset")
    with tempfile.TemporaryDirectory(prefix="distcore-") as folder:
        path = os.path.join(folder, "samples")
        for size, run in itertools.groupby(batches, size_of):
            while size and _write(path, itertools.islice(run, _BATCHES_IN_A_FILE), inputs, size):
                dataset = dataset_class()
                dataset.init(batch_size=size, thread_num=1, use_var=list(inputs), pipe_command="cat")
                dataset.set_filelist([path])
                yield dataset


def _write(path: str, batches: Iterable[Batch], inputs: Sequence[Any], size: int) -> bool:
    """A line for each sample, with a count and then the values of each input. False where there was none."""
    with open(path, "w", encoding="ascii") as file:
        for batch in batches:
            for sample in zip(*(_rows(batch, variable, size) for variable in inputs), strict=True):
                print(*(f"{len(values)} {' '.join(map(str, values))}" for values in sample), file=file)
        return file.tell() > 0


def _rows(batch: Batch, variable: Any, size: int) -> Any:
    if variable.name not in batch:
        raise ValueError(f"a batch has {', '.join(batch)}, but not the input {variable.name}")
    array, shape = np.asarray(batch[variable.name]), (size, *variable.shape[1:])
    if array.shape != shape:
        raise ValueError(f"the input {variable.name} must have the shape {shape}, not {array.shape}")
    return array.reshape(size, -1).tolist()
