"""What a script trains through in the parameter-server modes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import distcore
from distcore_paddle.parameter_server.folders import Folder, folder_name

if TYPE_CHECKING:
    from paddle.distributed.fleet.dataset import DatasetBase
    from paddle.static import Variable

    from distcore_paddle.parameter_server.datasets import Batch
    from distcore_paddle.parameter_server.modes.base import Mode


class Trainer:
    """A worker's handle on the job, which ``strategy.minimize()`` returns. It is the same in every mode."""

    def __init__(self, mode: Mode, role: str) -> None:
        self._mode = mode
        self._role = role

    @property
    def steps(self) -> int:
        """The steps that this worker has taken in this job."""
        return self._mode.context.progress.steps

    def train(self, data: Iterable[Batch] | DatasetBase, *, print_every: int | None = 100) -> float | None:
        """Take a step for each of this worker's batches. Every worker calls it; their numbers of batches may differ.

        Args:
            data: Batches, each with an array for every input's name; or a ``QueueDataset`` or ``InMemoryDataset``.
            print_every: Worker 0 prints its step, loss and speed after about this many steps. None prints nothing.

        Returns:
            The mean loss of this worker's steps; None if there were none, or where Paddle does not report the loss.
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

        Args:
            batch: An array for each of the model's inputs, by name.
            variable: What to compute in place of the loss, or its name.
        """
        mode = self._running_mode()
        value = mode.evaluate(batch, mode.model.loss if variable is None else variable)
        return value.item() if variable is None else value

    def save(self, folder: Folder) -> None:
        """Write the dense weights and the tables into a folder. Every worker calls it.

        Args:
            folder: A path that every node sees, or an ``hdfs:`` or ``afs:`` one.
        """
        self._running_mode().save(folder_name(folder))

    def _running_mode(self) -> Mode:
        if self._role != "worker":
            raise distcore.LaunchError(f"a {self._role} does not train; call strategy.serve() in it")
        if not self._mode.is_running:
            raise distcore.LaunchError("the job has ended; use the trainer inside `with strategy:`")
        return self._mode
