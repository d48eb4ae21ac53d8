"""One process's part in a parameter-server job, from joining it to leaving it."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.distributed import fleet
from paddle.optimizer import Optimizer
from paddle.static import Variable

import distcore
from distcore_paddle import capabilities, rendezvous
from distcore_paddle.environment import HETER_WORKERS, SERVERS, endpoints
from distcore_paddle.parameter_server import roles, runtime
from distcore_paddle.parameter_server.folders import Folder, folder_name
from distcore_paddle.parameter_server.model import Model
from distcore_paddle.parameter_server.modes.base import AsyncMode, Context, LocalMode, Mode
from distcore_paddle.parameter_server.modes.geo import GeoMode
from distcore_paddle.parameter_server.modes.gpubox import GpuboxMode
from distcore_paddle.parameter_server.modes.heter import HeterMode
from distcore_paddle.parameter_server.modes.sync import SyncMode
from distcore_paddle.parameter_server.progress import Progress
from distcore_paddle.parameter_server.tables import read_tables
from distcore_paddle.parameter_server.trainer import Trainer
from distcore_paddle.workarounds import require_known_release, sparse

T = TypeVar("T")
_MEMBERS = {"server": SERVERS, "heter_worker": HETER_WORKERS}
_MODES = {"sync": SyncMode, "async": AsyncMode, "geo": GeoMode, "heter": HeterMode, "gpubox": GpuboxMode}


class ServerJob:
    """One process's membership of a parameter-server job.

    Paddle's servers take only its older static programs, so those are switched on until ``leave``.
    """

    def __init__(
        self,
        strategy: distcore.Strategy,
        native: fleet.DistributedStrategy,
        device: Callable[[], str],
        has_servers: bool,
    ) -> None:
        self._strategy = strategy
        self._native = native
        self._has_servers = has_servers
        self._mode_name = strategy.plan.strategy or ""
        self._mode: Mode | None = None
        if has_servers and self._mode_name in ("sync", "heter"):
            require_known_release(self._mode_name)
        if self._mode_name == "gpubox":  # a trainer that is alone on its node drives every GPU
            os.environ.setdefault("FLAGS_selected_gpus", ",".join(map(str, range(capabilities.count_devices("gpu")))))
        self._device = device()  # which reads the variable above
        with contextlib.ExitStack() as stack:
            stack.enter_context(runtime.static_programs())
            if has_servers:
                self._roles = roles.join(strategy.environment, strategy.join_timeout, strategy.plan.collective_timeout)
            self._exits = stack.pop_all()

    @property
    def has_trainer(self) -> bool:
        return self._mode is not None

    def all_gather(self, value: T) -> list[T]:
        return self._roles.all_gather(value) if self._strategy.environment.world_size > 1 else [value]

    def _densify_gradients(self, optimizer: Optimizer) -> None:
        if self._device == "cpu" and not self._has_servers:
            sparse.densify_gradients(optimizer)
        elif self._device == "cpu" and self._mode_name == "geo":  # in the other modes the servers optimize
            sparse.densify_gradients(optimizer, self._strategy.plan.options.remote_sparse)

    def wrap(self, optimizer: Optimizer) -> Any:
        self._densify_gradients(optimizer)
        if not self._has_servers:
            return optimizer
        if self._mode_name in ("sync", "heter"):
            raise distcore.LaunchError(f"fleet's own optimizer crashes in {self._mode_name}; use strategy.minimize()")
        return fleet.distributed_optimizer(optimizer, self._native)

    def minimize(self, loss: Variable, optimizer: Optimizer, resume_from: Folder | None) -> Trainer:
        if self._mode is not None:
            raise distcore.LaunchError("minimize() was called twice; a job's servers hold one model")
        model = Model(loss)
        options = self._strategy.plan.options
        if self._has_servers:
            findings = list(model.check(self._mode_name, options, optimizer))
            if findings:
                raise distcore.ConfigError(findings)
        self._densify_gradients(optimizer)
        context = Context(
            model=model,
            optimizer=optimizer,
            native=copy.deepcopy(self._native),
            tables=read_tables(options.table_parameters)[0],
            executor=paddle.static.Executor(self._device),
            environment=self._strategy.environment,
            servers=endpoints(os.environ, SERVERS),
            all_gather=self.all_gather,
            join_timeout=self._strategy.join_timeout,
            progress=Progress(self._strategy.heartbeat, is_printing=self._strategy.is_main),
            activity=self._strategy.activity,
            is_on_cpu=self._device == "cpu",
        )
        mode_class = _MODES[self._mode_name] if self._has_servers else LocalMode
        self._mode = mode_class(context)
        if self._strategy.is_worker:
            self._mode.start(None if resume_from is None else folder_name(resume_from))
        return Trainer(self._mode, self._strategy.environment.role)

    def serve(self) -> None:
        environment = self._strategy.environment
        if environment.role == "server" and runtime.has_model():
            fleet.init_server()
            fleet.run_server()
        elif isinstance(self._mode, HeterMode):
            self._mode.serve()
        elif not rendezvous.wait_for_shutdown(
            endpoints(os.environ, _MEMBERS[environment.role])[environment.role_rank or 0]
        ):
            raise distcore.LaunchError(f"a {environment.role} needs the model too; call minimize() before serve()")

    def leave(self, is_failing: bool) -> None:
        with self._exits:
            if is_failing or not self._strategy.is_worker:
                return
            if self._mode is not None:
                self._mode.stop()
            elif self._has_servers and not runtime.has_model():
                self.all_gather(None)
                if self._strategy.is_main:
                    rendezvous.send_shutdown([*endpoints(os.environ, SERVERS), *endpoints(os.environ, HETER_WORKERS)])
