"""What the modes share; training in a single process; and the async mode."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.distributed import fleet
from paddle.distributed.fleet.dataset import DatasetBase
from paddle.optimizer import Optimizer
from paddle.static import Executor, Program, Variable

import distcore
from distcore_paddle.environment import Endpoint
from distcore_paddle.parameter_server import runtime, saved
from distcore_paddle.parameter_server.datasets import Batch
from distcore_paddle.parameter_server.model import Model
from distcore_paddle.parameter_server.progress import Progress
from distcore_paddle.parameter_server.tables import table_configs


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a Mode needs to know of the job."""

    model: Model
    optimizer: Optimizer
    native: fleet.DistributedStrategy
    tables: dict[str, dict[str, Any]]
    executor: Executor
    is_on_cpu: bool
    environment: distcore.ClusterEnvironment
    servers: list[Endpoint]
    all_gather: Callable[[Any], list[Any]]
    #: The seconds that each wait for another process may take.
    join_timeout: float
    progress: Progress
    #: Marks work whose steps cannot be counted, so that the launcher does not take it for a hang.
    activity: Callable[[str], AbstractContextManager[None]]


class Mode:
    """A way to train a static program. Making one splits it, in every role; only workers then call ``start``."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.model = context.model
        self.executor = context.executor
        self.is_running = False
        parameter_names = {parameter.name for parameter in self.model.program.all_parameters()}
        self.program = self._minimize()
        self._startup = paddle.static.default_startup_program()
        self._forward: Program | None = None
        self._parameter_names = parameter_names

    def _minimize(self) -> Program:
        """Add the backward pass, and return this role's program."""
        raise NotImplementedError

    def start(self, resume_from: str | None) -> None:
        raise NotImplementedError

    def save(self, folder: str) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        self.is_running = False

    def train_on_batches(self, batches: Iterable[Batch]) -> None:
        self._warn_of_dumps()
        for batch in batches:
            (loss,) = self.executor.run(self.program, feed=dict(batch), fetch_list=[self.model.loss.name])
            self._after_step()
            self.context.progress.add(float(np.mean(loss)))

    def train_on_dataset(self, dataset: DatasetBase) -> None:
        if self.context.is_on_cpu:
            with self.context.progress.following(self.program, self.model.loss):
                self._run_dataset_trainer(dataset)
        else:
            self._train_uncounted(dataset)

    def _train_uncounted(self, dataset: DatasetBase) -> None:
        with self.context.activity("training"):
            self._run_dataset_trainer(dataset)

    def _run_dataset_trainer(self, dataset: DatasetBase) -> None:
        runtime.forget_programs(self.executor)
        self.executor.train_from_dataset(program=self.program, dataset=dataset)

    def evaluate(self, batch: Batch, variable: Variable | str) -> NDArray[Any]:
        self._forward = self._forward or runtime.forward_only(self.program)
        with runtime.fresh_statistics(self._forward, self._parameter_names, self.executor.place):
            (value,) = self.executor.run(self._forward, dict(batch), [getattr(variable, "name", variable)])
            return np.array(value)

    def _after_step(self) -> None:
        pass

    def _warn_of_dumps(self) -> None:
        dumps: Mapping[str, Any] = self.context.native.trainer_desc_configs
        if dumps["dump_fields"] or dumps["dump_param"]:
            message = "Paddle writes dump_fields and dump_param only when train() is given a Dataset"
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=4)

    def _local_tensors(self) -> dict[str, Any]:
        """The tensors that this process holds: its parameters, and the optimizer's state."""
        scope = paddle.static.global_scope()
        kind = paddle.base.core.VarDesc.VarType.DENSE_TENSOR
        made = {
            name for op in self._startup.global_block().ops if op.type != "fake_init" for name in op.output_arg_names
        }
        names = [var.name for var in self._startup.list_vars() if var.name in made and var.type == kind]
        return {name: scope.find_var(name).get_tensor() for name in names if not name.startswith("learning_rate")}

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.array(tensor) for name, tensor in self._local_tensors().items()}

    def _initialise(self, resume_from: str | None) -> None:
        self.executor.run(self._startup)
        if resume_from is not None:
            tensors = self._local_tensors()
            for name, array in saved.read_arrays(resume_from, self._arrays()).items():
                tensors[name].set(array, self.executor.place)


class LocalMode(Mode):
    """A single process, which is plain Paddle and runs on any build."""

    def _minimize(self) -> Program:
        runtime.keep_tables_local(self.model)
        self.context.optimizer.minimize(self.model.loss)
        return self.model.program

    def start(self, resume_from: str | None) -> None:
        self._initialise(resume_from)
        self.is_running = True

    def save(self, folder: str) -> None:
        saved.write_arrays(folder, self._arrays())


class AsyncMode(Mode):
    """The async mode, and what the other modes share with it."""

    def _minimize(self) -> Program:
        fleet.distributed_optimizer(self.context.optimizer, self.context.native).minimize(self.model.loss)
        split: Program = self.model.loss.block.program
        return split

    def _configure_tables(self, tables: dict[str, dict[str, Any]]) -> None:
        entries: Any = self.context.native.sparse_table_configs
        del entries[:]  # assigning appends
        self.context.native.sparse_table_configs = table_configs(self.context.tables | tables)

    def start(self, resume_from: str | None) -> None:
        self._initialise(None)
        self._connect()
        if resume_from is not None:
            self._load_tables(resume_from)

    def _connect(self) -> None:
        fleet.init_worker()
        self.client = runtime.Client()
        self.is_running = True

    def _load_tables(self, folder: str) -> None:
        saved.require_tables(folder, self.client.files_by_table())
        fleet.load_model(folder, mode=0)
        self._pull_dense()

    def _flush(self) -> None:
        """Wait until the servers have the gradients of this trainer's batches."""
        self.client.flush()

    def _pull_dense(self) -> None:
        self.client.pull_dense()

    def _after_step(self) -> None:
        self._pull_dense()  # only Paddle's Dataset trainer pulls dense weights by itself

    def evaluate(self, batch: Batch, variable: Variable | str) -> NDArray[Any]:
        self._flush()
        self._pull_dense()
        return super().evaluate(batch, variable)

    def save(self, folder: str) -> None:
        saved.require_plain_name(folder)
        self._flush()
        fleet.save_persistables(self.executor, folder)
        saved.require_tables(folder, self.client.files_by_table())

    def stop(self) -> None:
        super().stop()
        self.client.stop(stops_servers=self.context.environment.global_rank == 0)
