"""The gpubox mode, through the private calls that PaddleRec's gpubox trainer makes on Paddle 3.0."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import paddle
from paddle.base import core
from paddle.distributed import fleet
from paddle.distributed.fleet.dataset import DatasetBase

import distcore
from distcore_paddle.parameter_server import datasets, runtime
from distcore_paddle.parameter_server.datasets import Batch
from distcore_paddle.parameter_server.modes.base import AsyncMode


class GpuboxMode(AsyncMode):
    """Tables in the GPUs' memory, filled for each pass over a Dataset that is in memory."""

    def _connect(self) -> None:
        fleet.init_worker()  # the server is inside this process
        self.client = runtime.Client()
        self._box = GpuBox()
        self.is_running = True

    def _pull_dense(self) -> None:
        pass

    def train_on_batches(self, batches: Iterable[Batch]) -> None:
        for dataset, _ in datasets.as_datasets(batches, self.model.inputs, paddle.distributed.InMemoryDataset):
            self.train_on_dataset(dataset)

    def train_on_dataset(self, dataset: DatasetBase) -> None:
        with self._box.holding(dataset):
            self._train_uncounted(dataset)

    def evaluate(self, batch: Batch, variable: object) -> NoReturn:
        raise distcore.DistcoreError("gpubox can read its tables only during train(); save, and evaluate under async")

    def stop(self) -> None:
        self.is_running = False
        fleet.stop_worker()
        self._box.close()


class GpuBox:
    """Moves the tables onto the GPUs and back."""

    def __init__(self) -> None:
        self._box = core.PSGPU()  # type: ignore[attr-defined]  # only in builds that have gpubox
        self._box.init_gpu_ps([int(number) for number in os.environ["FLAGS_selected_gpus"].split(",")])  # noqa: SIM112

    @contextlib.contextmanager
    def holding(self, dataset: Any) -> Iterator[None]:
        dataset._set_use_ps_gpu(1)
        dataset.load_into_memory()
        self._box.begin_pass()
        yield
        self._box.end_pass()
        dataset.release_memory()

    def close(self) -> None:
        self._box.finalize()
