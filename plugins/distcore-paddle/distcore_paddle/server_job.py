"""One process's part in a parameter-server job, from joining it to leaving it."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import TYPE_CHECKING, Any, TypeVar

import paddle
from paddle.distributed import fleet

import distcore
from distcore_paddle import capabilities
from distcore_paddle.engine import Engine, GeoEngine, GpuboxEngine, LocalEngine, ServerEngine, Setting
from distcore_paddle.environment import SERVERS, endpoints
from distcore_paddle.model import Model
from distcore_paddle.tables import read_tables
from distcore_paddle.trainer import Folder, Trainer, folder_name
from distcore_paddle.workarounds import require_known_release, roles, runtime
from distcore_paddle.workarounds.heter import HeterEngine
from distcore_paddle.workarounds.sync import SyncEngine

if TYPE_CHECKING:
    from distcore_paddle.strategy import PaddleStrategy

T = TypeVar("T")
_ENGINES = {"sync": SyncEngine, "async": ServerEngine, "geo": GeoEngine, "heter": HeterEngine, "gpubox": GpuboxEngine}


class ServerJob:
    """Paddle's servers take only its older static programs, so those are switched on until ``leave``."""

    def __init__(self, strategy: PaddleStrategy, native: Any, has_servers: bool) -> None:
        self._strategy, self._native, self._has_servers = strategy, native, has_servers
        self._mode = strategy.plan.strategy or ""
        self._engine: Engine | None = None
        self._is_wrapped = False
        if has_servers and self._mode in ("sync", "heter"):
            require_known_release(self._mode)
        if self._mode == "gpubox":  # a trainer that is alone on its node drives every GPU
            os.environ.setdefault("FLAGS_selected_gpus", ",".join(map(str, range(capabilities.count_devices("gpu")))))
        self._device = strategy.device
        with contextlib.ExitStack() as stack:
            stack.enter_context(runtime.static_programs())
            if has_servers:
                self._roles = roles.join(strategy.environment, strategy.join_timeout)
            self._exits = stack.pop_all()

    def all_gather(self, value: T) -> list[T]:
        return self._roles.all_gather(value) if self._strategy.environment.world_size > 1 else [value]

    def wrap(self, optimizer: Any) -> Any:
        if not self._has_servers:
            return optimizer
        if self._mode in ("sync", "heter"):
            raise distcore.LaunchError(f"fleet's own optimizer crashes in {self._mode}; use strategy.minimize()")
        self._is_wrapped = True
        return fleet.distributed_optimizer(optimizer, self._native)

    def minimize(self, loss: Any, optimizer: Any, resume_from: Folder | None) -> Trainer:
        if self._engine is not None:
            raise distcore.LaunchError("minimize() was called twice; a job's servers hold one model")
        model = Model(loss)
        options = self._strategy.plan.options
        if self._has_servers and (findings := list(model.check(self._mode, options, optimizer))):
            raise distcore.ConfigError(findings)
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
        if self._engine is None and not self._is_wrapped:
            raise distcore.LaunchError("a server needs the model too; call strategy.minimize() before serve()")
        if isinstance(self._engine, HeterEngine) and self._strategy.environment.role == "heter_worker":
            self._engine.serve()
        else:
            fleet.init_server()
            fleet.run_server()

    def leave(self, is_failing: bool) -> None:
        with self._exits:
            if self._engine is not None and self._strategy.is_worker and not is_failing:
                self._engine.stop()
