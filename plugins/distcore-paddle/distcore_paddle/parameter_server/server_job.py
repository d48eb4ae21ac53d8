"""One process's part in a parameter-server job, from joining it to leaving it."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import TYPE_CHECKING, Any, TypeVar

import paddle
from paddle.distributed import fleet

import distcore
from distcore_paddle import capabilities, rendezvous
from distcore_paddle.environment import HETER_WORKERS, SERVERS, endpoints
from distcore_paddle.parameter_server.engine import Engine, GeoEngine, GpuboxEngine, LocalEngine, ServerEngine, Setting
from distcore_paddle.parameter_server.model import Model
from distcore_paddle.parameter_server.tables import read_tables
from distcore_paddle.parameter_server.trainer import Folder, Trainer, folder_name
from distcore_paddle.workarounds import geo, require_known_release, roles, runtime, sparse
from distcore_paddle.workarounds.heter import HeterEngine
from distcore_paddle.workarounds.sync import SyncEngine

if TYPE_CHECKING:
    from distcore_paddle.strategy import PaddleStrategy

T = TypeVar("T")
_MEMBERS = {"server": SERVERS, "heter_worker": HETER_WORKERS}
_ENGINES = {"sync": SyncEngine, "async": ServerEngine, "geo": GeoEngine, "heter": HeterEngine, "gpubox": GpuboxEngine}


class ServerJob:
    """Paddle's servers take only its older static programs, so those are switched on until ``leave``."""

    def __init__(self, strategy: PaddleStrategy, native: Any, has_servers: bool) -> None:
        self._strategy, self._native, self._has_servers = strategy, native, has_servers
        self._mode = strategy.plan.strategy or ""
        self._engine: Engine | None = None
        if has_servers and self._mode in ("sync", "heter"):
            require_known_release(self._mode)
        if self._mode == "gpubox":  # a trainer that is alone on its node drives every GPU
            os.environ.setdefault("FLAGS_selected_gpus", ",".join(map(str, range(capabilities.count_devices("gpu")))))
        self._device = strategy.device
        with contextlib.ExitStack() as stack:
            stack.enter_context(runtime.static_programs())
            if has_servers:
                self._roles = roles.join(strategy.environment, strategy.join_timeout)
                if self._mode == "geo":
                    geo.start_in_turns(strategy.is_main, lambda: self.all_gather(None))
            self._exits = stack.pop_all()

    def all_gather(self, value: T) -> list[T]:
        return self._roles.all_gather(value) if self._strategy.environment.world_size > 1 else [value]

    def _repair(self, optimizer: Any) -> None:
        if self._device == "cpu" and not self._has_servers:
            sparse.densify_gradients(optimizer)
        elif self._device == "cpu" and self._mode == "geo":  # in the other modes the servers optimize
            sparse.densify_gradients(optimizer, self._strategy.plan.options.remote_sparse)

    def wrap(self, optimizer: Any) -> Any:
        self._repair(optimizer)
        if not self._has_servers:
            return optimizer
        if self._mode in ("sync", "heter"):
            raise distcore.LaunchError(f"fleet's own optimizer crashes in {self._mode}; use strategy.minimize()")
        if self._strategy.is_worker and self._mode != "gpubox":  # the script's fleet.init_worker() would not wait
            rendezvous.wait_for(endpoints(os.environ, SERVERS), "server", self._strategy.join_timeout)
        return fleet.distributed_optimizer(optimizer, self._native)

    def minimize(self, loss: Any, optimizer: Any, resume_from: Folder | None) -> Trainer:
        if self._engine is not None:
            raise distcore.LaunchError("minimize() was called twice; a job's servers hold one model")
        model = Model(loss)
        options = self._strategy.plan.options
        if self._has_servers and (findings := list(model.check(self._mode, options, optimizer))):
            raise distcore.ConfigError(findings)
        self._repair(optimizer)
        setting = Setting(
            model=model,
            optimizer=optimizer,
            native=copy.deepcopy(self._native),
            tables=read_tables(options.table_parameters)[0],
            executor=paddle.static.Executor(self._device),
            environment=self._strategy.environment,
            servers=endpoints(os.environ, SERVERS),
            all_gather=self.all_gather,
            seconds=self._strategy.join_timeout,
        )
        self._engine = (_ENGINES[self._mode] if self._has_servers else LocalEngine)(setting)
        if self._strategy.is_worker:
            self._engine.start(None if resume_from is None else folder_name(resume_from))
        return Trainer(self._engine, self._strategy.environment.role)

    def serve(self) -> None:
        environment = self._strategy.environment
        if environment.role == "server" and runtime.has_model():
            fleet.init_server()
            fleet.run_server()
        elif isinstance(self._engine, HeterEngine):
            self._engine.serve()
        elif not rendezvous.stand_by(endpoints(os.environ, _MEMBERS[environment.role])[environment.role_rank or 0]):
            raise distcore.LaunchError(f"a {environment.role} needs the model too; call minimize() before serve()")

    def leave(self, is_failing: bool) -> None:
        with self._exits:
            if is_failing or not self._strategy.is_worker:
                return
            if self._engine is not None:
                self._engine.stop()
            elif self._has_servers and not runtime.has_model():
                self.all_gather(None)
                if self._strategy.is_main:
                    rendezvous.dismiss([*endpoints(os.environ, SERVERS), *endpoints(os.environ, HETER_WORKERS)])
