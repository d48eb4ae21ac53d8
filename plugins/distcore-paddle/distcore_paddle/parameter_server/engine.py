"""How each mode takes steps, behind ``Trainer``. Those of sync and heter are among the workarounds."""

from __future__ import annotations

import time
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.parameter_server import datasets, saved
from distcore_paddle.parameter_server.model import Model
from distcore_paddle.parameter_server.trainer import Batch
from distcore_paddle.processes import Endpoint
from distcore_paddle.settings import table_configs
from distcore_paddle.workarounds import runtime


@dataclass(frozen=True, kw_only=True)
class Setting:
    model: Model
    optimizer: Any
    native: Any
    tables: dict[str, dict[str, Any]]
    executor: Any
    environment: distcore.ClusterEnvironment
    servers: list[Endpoint]
    all_gather: Callable[[Any], list[Any]]
    #: The limit of each wait for another process.
    seconds: float


class Engine:
    """Made in every role; only workers go on to ``start``."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.model, self.executor = setting, setting.model, setting.executor
        self.is_running = False
        self.program = self._minimize()
        self._startup = paddle.static.default_startup_program()
        self._forward: Any = None

    def _minimize(self) -> Any:
        """Add the backward pass, and give this role's program."""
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
            self.executor.run(self.program, feed=dict(batch))
            self._after_step()

    def train_on_dataset(self, dataset: Any) -> None:
        runtime.forget_programs(self.executor)
        self.executor.train_from_dataset(program=self.program, dataset=dataset)

    def evaluate(self, batch: Batch, variable: Any) -> Any:
        self._forward = self._forward or runtime.forward_only(self.program)
        return self.executor.run(self._forward, feed=dict(batch), fetch_list=[getattr(variable, "name", variable)])[0]

    def _after_step(self) -> None:
        pass

    def _warn_of_dumps(self) -> None:
        dumps = self.setting.native.trainer_desc_configs
        if dumps["dump_fields"] or dumps["dump_param"]:
            message = "Paddle writes dump_fields and dump_param only when train() is given a Dataset"
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=4)

    def _held(self) -> dict[str, Any]:
        """The tensors that this process holds: its parameters, and the optimizer's state."""
        scope, kind = paddle.static.global_scope(), paddle.base.core.VarDesc.VarType.DENSE_TENSOR
        made = {
            name for op in self._startup.global_block().ops if op.type != "fake_init" for name in op.output_arg_names
        }
        names = [each.name for each in self._startup.list_vars() if each.name in made and each.type == kind]
        return {name: scope.find_var(name).get_tensor() for name in names if not name.startswith("learning_rate")}

    def _arrays(self) -> dict[str, Any]:
        return {name: np.array(tensor) for name, tensor in self._held().items()}

    def _initialise(self, resume_from: str | None) -> None:
        self.executor.run(self._startup)
        if resume_from is not None:
            tensors = self._held()
            for name, array in saved.read_arrays(resume_from, self._arrays()).items():
                tensors[name].set(array, self.executor.place)


class LocalEngine(Engine):
    """A lone process: plain Paddle, on any build."""

    def _minimize(self) -> Any:
        runtime.keep_tables_local(self.model)
        self.setting.optimizer.minimize(self.model.loss)
        return self.model.program

    def start(self, resume_from: str | None) -> None:
        self._initialise(resume_from)
        self.is_running = True

    def save(self, folder: str) -> None:
        saved.write_arrays(folder, self._arrays())


class ServerEngine(Engine):
    """The async mode, and what the other modes share with it."""

    def _minimize(self) -> Any:
        fleet.distributed_optimizer(self.setting.optimizer, self.setting.native).minimize(self.model.loss)
        return self.model.loss.block.program

    def _configure_tables(self, tables: dict[str, dict[str, Any]]) -> None:
        del self.setting.native.sparse_table_configs[:]  # assigning appends
        self.setting.native.sparse_table_configs = table_configs(self.setting.tables | tables)

    def start(self, resume_from: str | None) -> None:
        self._initialise(None)
        self._connect()
        if resume_from is not None:
            self._load_tables(resume_from)

    def _connect(self) -> None:
        # fleet's own wait for the servers is an empty function, and its first call to one that is not up fails.
        rendezvous.wait_for(self.setting.servers, "server", self.setting.seconds)
        fleet.init_worker()
        self.client = runtime.Client()
        self.is_running = True

    def _load_tables(self, folder: str) -> None:
        saved.require_tables(folder, self.client.files_by_table())
        fleet.load_model(folder, mode=0)
        self._refresh()

    def _refresh(self) -> None:
        self.client.pull_dense()

    def _after_step(self) -> None:
        self._refresh()  # only Paddle's Dataset trainer does so by itself

    def evaluate(self, batch: Batch, variable: Any) -> Any:
        self.client.flush()
        self._refresh()
        return super().evaluate(batch, variable)

    def save(self, folder: str) -> None:
        saved.require_plain_name(folder)
        self.client.flush()
        fleet.save_persistables(self.executor, folder)
        saved.require_tables(folder, self.client.files_by_table())

    def stop(self) -> None:
        super().stop()
        self.client.stop(stops_servers=self.setting.environment.global_rank == 0)


class GeoEngine(ServerEngine):
    """Each trainer optimizes a copy of the model, and a thread of Paddle's exchanges the changes."""

    _QUIET_SECONDS, _MOST_POLLS = 0.3, 30

    def _minimize(self) -> Any:
        """In this mode Paddle gives the tables that only servers hold a learning rate of 0."""
        if remote := self.setting.native.trainer_desc_configs["remote_sparse"]:
            rules = [f"{part}_sgd_param.{rule}" for part in ("embed", "embedx") for rule in ("adam", "naive")]
            rates = {f"accessor.{rule}.learning_rate": self.setting.optimizer.get_lr() for rule in rules}
            self._configure_tables({name: rates | self.setting.tables.get(name, {}) for name in remote})
        return super()._minimize()

    def start(self, resume_from: str | None) -> None:
        self._initialise(resume_from)  # first, since connecting makes trainer 0's copy the one that all start from
        self._connect()
        if resume_from is not None and self._has_remote_tables:
            self._load_tables(resume_from)

    @property
    def _has_remote_tables(self) -> bool:
        return any(op.type == "distributed_lookup_table" for op in self.program.global_block().ops)

    def _refresh(self) -> None:
        pass

    def save(self, folder: str) -> None:
        """A geo table on a server writes nothing, so trainer 0 saves its copy, once the exchanges have died down."""
        previous = None
        for _ in range(self._MOST_POLLS):
            digests = self.setting.all_gather([zlib.crc32(array) for array in self._arrays().values()])
            if digests == previous:
                break
            previous = digests
            time.sleep(self._QUIET_SECONDS)
        if self.setting.environment.global_rank == 0:
            saved.write_arrays(folder, self._arrays())
        if self._has_remote_tables:
            super().save(folder)
        self.setting.all_gather(None)


class GpuboxEngine(ServerEngine):
    """Tables in the GPUs' memory, filled for each pass over a Dataset that is in memory."""

    def _connect(self) -> None:
        fleet.init_worker()  # the server is inside this process
        self.client = runtime.Client()
        self._box = runtime.GpuBox()
        self.is_running = True

    def _refresh(self) -> None:
        pass

    def train_on_batches(self, batches: Iterable[Batch]) -> None:
        for dataset in datasets.as_datasets(batches, self.model.inputs, paddle.distributed.InMemoryDataset):
            self.train_on_dataset(dataset)

    def train_on_dataset(self, dataset: Any) -> None:
        with self._box.holding(dataset):
            super().train_on_dataset(dataset)

    def evaluate(self, batch: Batch, variable: Any) -> Any:
        raise distcore.DistcoreError("gpubox can read its tables only during train(); save, and evaluate under async")

    def stop(self) -> None:
        self.is_running = False
        fleet.stop_worker()
        self._box.close()
