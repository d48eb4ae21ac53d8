"""What a script trains through in the parameter-server modes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import distcore

if TYPE_CHECKING:
    from paddle.distributed.fleet.dataset import DatasetBase
    from paddle.static import Variable

    from distcore_paddle.parameter_server.modes.base import Mode

Folder = str | os.PathLike[str]
#: An array for each of the model's inputs, by name.
Batch = Mapping[str, Any]
REMOTE = ("hdfs:", "afs:")


def folder_name(folder: Folder) -> str:
    """An absolute path, since the servers may have another working folder."""
    name = os.fspath(folder)
    return name if name.startswith(REMOTE) else os.path.abspath(name)


class Trainer:
    """A worker's handle on the job, which ``strategy.minimize()`` returns. It is the same in every mode."""

    def __init__(self, engine: Mode, role: str) -> None:
        self._mode = engine
        self._role = role

    @property
    def steps(self) -> int:
        """The steps that this worker has taken in this job."""
        return self._mode.context.progress.steps

    def train(self, data: Iterable[Batch] | DatasetBase, *, print_every: int | None = 100) -> float | None:
        """Take a step for each of this worker's batches. Every worker calls it; their numbers of batches may differ.

        ``data`` is an iterable of batches, or one of Paddle's own ``QueueDataset`` and ``InMemoryDataset``.
        Worker 0 prints its step, loss and speed after about every ``print_every`` steps. The result is the mean loss
        of this worker's steps; it is None if there were none, or in a mode where Paddle does not report the loss.
        """
        mode = self._running_mode()
        mode.context.progress.begin(print_every)
        if isinstance(data, Mapping):
            raise TypeError("train() takes an iterable of batches; for one, write train([batch])")
        if hasattr(data, "set_filelist"):
            mode.train_on_dataset(cast("DatasetBase", data))
        else:
            mode.train_on_batches(data)
        return mode.context.progress.mean_loss

    def evaluate(self, batch: Batch, variable: Variable | str | None = None) -> Any:
        """The batch's loss under the latest weights, as a float; or the array of another variable or parameter.

        A metric such as AUC is that of this batch alone, and the totals that training keeps for it do not change.
        """
        mode = self._running_mode()
        value = mode.evaluate(batch, mode.model.loss if variable is None else variable)
        return value.item() if variable is None else value

    def save(self, folder: Folder) -> None:
        """Write the dense weights and the tables into a folder that every node sees. Every worker calls it."""
        self._running_mode().save(folder_name(folder))

    def _running_mode(self) -> Mode:
        if self._role != "worker":
            raise distcore.LaunchError(f"a {self._role} does not train; call strategy.serve() in it")
        if not self._mode.is_running:
            raise distcore.LaunchError("the job has ended; use the trainer inside `with strategy:`")
        return self._mode
