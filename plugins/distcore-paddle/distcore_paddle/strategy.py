"""The backend: a plan as a ``fleet.DistributedStrategy``, and the job that trains with it."""

from __future__ import annotations

import functools
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import distcore
from distcore_paddle import capabilities, processes
from distcore_paddle.collective.settings import collective_settings, keys_beyond_the_engine
from distcore_paddle.environment import HETER_WORKERS, SERVERS, endpoints
from distcore_paddle.parameter_server import settings
from distcore_paddle.parameter_server.tables import read_tables

if TYPE_CHECKING:
    from paddle import Tensor
    from paddle.amp import GradScaler
    from paddle.distributed.fleet import DistributedStrategy
    from paddle.nn import Layer
    from paddle.optimizer import Optimizer
    from paddle.static import Variable

    from distcore_paddle.collective.prepared import PreparedSteps, Tensors
    from distcore_paddle.options import PaddleOptions, PaddlePlan
    from distcore_paddle.parameter_server.job import ServerJob
    from distcore_paddle.parameter_server.trainer import Trainer

T = TypeVar("T")


class PaddleStrategy(distcore.Strategy):
    """PaddlePaddle's fleet. Collective jobs use ``engine``; parameter-server jobs use ``minimize`` and ``serve``."""

    name = "paddle"
    Options = distcore.lazy_options("distcore_paddle.options", "PaddleOptions")
    frameworks = ("paddle",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **{name: {} for name in ("collective", *settings.SERVER_MODES)},
        "ddp": {"parallel.zero_stage": 0},
        "fsdp": {"parallel.zero_stage": 3},
        "fsdp2": {"parallel.zero_stage": 3},
    }
    supports = (
        "parallel.model_parallel",
        "parallel.pipeline_stage",
        "parallel.context_parallel",
        "parallel.micro_batch_num",
        "parallel.zero_stage",
        "parallel.shard_size",
        "parallel.offload",
        "batch",
        "precision",
        "gradient_clipping",
        "collective_timeout",
    )
    plan: PaddlePlan
    native: DistributedStrategy

    def __init__(self, plan: PaddlePlan, environment: distcore.ClusterEnvironment) -> None:
        if _uses_servers(plan) and environment.creates_processes_externally:
            plan = settings.with_jobs_options(plan, os.environ)
        super().__init__(plan, environment)
        self._job: ServerJob | None = None
        #: The Engine behind ``train_step``, by the ids of its model and optimizer.
        self._prepared: dict[tuple[int, int], PreparedSteps] = {}

    @classmethod
    def choose_preset(cls, plan: PaddlePlan) -> str:
        if plan.options.heter_workers:
            return "heter"
        if plan.options.servers:
            return "async" if plan.options.geo_step is None else "geo"
        return "collective"

    @classmethod
    def check(cls, plan: PaddlePlan) -> Iterator[distcore.Finding]:
        yield from read_tables(plan.options.table_parameters)[1]
        if _uses_servers(plan):
            yield from settings.check_server_mode(plan)
        else:
            yield from settings.check_no_server_options(plan)

    @classmethod
    def engine_limits(cls, plan: PaddlePlan) -> Iterator[distcore.Finding]:
        if _uses_servers(plan):
            message = f"the parameter-server mode {plan.strategy} has no Engine"
            hint = "use strategy.minimize(), or the strategy collective"
            yield distcore.Finding.error("no-engine", "strategy", message, hint)
            return
        for key in keys_beyond_the_engine(plan):
            message = "Paddle's Engine has data parallelism, zero_stage 1 and pipelines, and not this layout"
            hint = "use one of those, or strategy.prepare() and strategy.train_step()"
            yield distcore.Finding.error("no-engine", key, message, hint)

    @classmethod
    def framework(cls) -> distcore.Framework:
        from distcore_paddle.framework import Paddle

        return Paddle()

    @classmethod
    def spare_ports(cls, options: PaddleOptions | None, workers: int) -> int:
        return processes.count_ports(options, workers)

    @classmethod
    def processes(cls, plan: PaddlePlan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        arrange = processes.server_mode_processes if _uses_servers(plan) else processes.collective_processes
        return list(arrange(plan, environment))

    def _settings(self) -> dict[str, Any]:
        if _uses_servers(self.plan):
            return settings.server_settings(self.plan)
        return collective_settings(self.plan)

    def describe(self) -> Mapping[str, Any]:
        return self._settings()

    def variables(self) -> Mapping[str, str]:
        seconds = self.plan.collective_timeout
        timeout = {} if seconds is None else {"PADDLE_PG_TIMEOUT": str(min(math.ceil(seconds * 1000), 2**31 - 1))}
        return {**super().variables(), **timeout}

    def build_native(self) -> DistributedStrategy:
        from paddle.distributed import fleet

        from distcore_paddle.workarounds import password

        capabilities.require_working_protobuf()
        password.hide_when_printed()
        if self._has_servers:
            self._require_servers()
            from distcore_paddle.parameter_server import startup

            startup.repair(
                self, endpoints(os.environ, SERVERS), lambda: self._job is not None and self._job.has_trainer
            )
        native = fleet.DistributedStrategy()
        for name, value in distcore.expand(self._settings()).items():
            if name == "fs_client_param" and isinstance(value["passwd"], distcore.Secret):
                value["passwd"] = value["passwd"].reveal()
            setattr(native, name, value)
        if not self.environment.creates_processes_externally:
            message = (
                f"no cluster was found, so this process is alone; for a distributed job, use: {self._launch_command()}"
            )
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=4)
        return native

    @property
    def is_distributed(self) -> bool:
        return super().is_distributed or self._has_servers

    @property
    def _has_servers(self) -> bool:
        is_launched = self.environment.creates_processes_externally
        return _uses_servers(self.plan) and is_launched and bool(os.environ.get(SERVERS))

    @functools.cached_property
    def device(self) -> str:
        """Paddle's name for this process's device, such as ``cpu`` or ``gpu:1``."""
        environment = self.environment
        accelerator = self.plan.resources.accelerator
        if environment.role == "server" or (self.plan.strategy == "heter" and self.is_worker):
            return "cpu"
        index = environment.device_index if self.is_worker else 0
        with self.importing_framework():
            return capabilities.choose_device(
                accelerator, index, launcher_selects_device=environment.name in ("paddle", "distcore")
            )

    def setup(self) -> None:
        if _uses_servers(self.plan):
            self._require_servers()
            native = self.native
            from distcore_paddle.parameter_server.job import ServerJob

            self._job = ServerJob(self, native, lambda: self.device, has_servers=self._has_servers)
            return
        if not self.is_worker:
            raise distcore.LaunchError(
                f"this process was started as a {self.environment.role}, but the strategy is collective; "
                f"choose one of {', '.join(settings.SERVER_MODES)}"
            )
        missing = list(capabilities.missing_on_cpu(self.plan)) if self.device == "cpu" else []
        if missing:
            raise distcore.ConfigError(missing)
        if self.plan.collective_timeout is not None and self.device.startswith(("xpu", "npu")):
            message = f"Paddle's groups on {self.device} take no timeout"
            hint = "remove collective_timeout, and use distcore run --hang-timeout"
            raise distcore.ConfigError.of("collective_timeout", message, hint, code="unsupported-build")
        from distcore_paddle.collective import group

        group.join(self.environment, self.native, self.device, self.join_timeout)

    def _require_servers(self) -> None:
        mode = self.plan.strategy or ""
        options = self.plan.options
        if not (self.is_distributed or options.servers or options.heter_workers or mode == "gpubox"):
            return  # a single process trains locally, on any build
        missing = list(capabilities.missing_for_servers(mode))
        if missing:
            raise distcore.ConfigError(missing)
        if not self._has_servers or (mode == "heter") != bool(os.environ.get(HETER_WORKERS)):
            roles = "servers and heter workers" if mode == "heter" else "servers (and no heter worker)"
            raise distcore.LaunchError(
                f"{mode} needs {roles}, which {self.environment.name} did not start; "
                f"on each node, use: {self._launch_command()}"
            )

    def _launch_command(self) -> str:
        script = shlex.join(sys.argv) if sys.argv[0] not in ("", "-", "-c") else "SCRIPT"
        counts = {name: getattr(self.plan.options, name) for name in ("servers", "heter_workers", "geo_step")}
        flags = "".join(f"--set paddle.{name}={count} " for name, count in counts.items() if count)
        workers = max(self.plan.resources.procs_per_node or 0, 1 if self.plan.strategy == "gpubox" else 2)
        return f"distcore run --backend paddle --strategy {self.plan.strategy} {flags}-n {workers} {script}"

    def teardown(self) -> None:
        job = self._job
        self._job = None
        self._prepared = {}
        if job is not None:
            job.leave(self.is_failing)
        elif self.is_distributed:
            from distcore_paddle.collective import group

            group.leave(self.is_failing)

    @classmethod
    def export_save(cls, save: distcore.OpenSave, export: distcore.Export) -> Path:
        from distcore_paddle.collective import exporting

        return exporting.write_from_save(save, export)

    def broadcast(self, value: T, source: int = 0) -> T:
        if _uses_servers(self.plan) or self.environment.world_size == 1:
            return super().broadcast(value, source)
        self.require_setup("a collective")
        from distcore_paddle.collective import group

        return group.broadcast(value, source % self.environment.world_size)

    def all_gather(self, value: T) -> list[T]:
        if not self.is_worker:
            raise distcore.LaunchError(
                f"collectives are for workers, and this is a {self.environment.role}; "
                "call strategy.serve() where not strategy.is_worker"
            )
        if self.environment.world_size == 1:
            return [value]
        self.require_setup("a collective")
        if self._job is not None:
            return self._job.all_gather(value)
        from distcore_paddle.collective import group

        return group.all_gather(value)

    def engine(
        self,
        model: Layer | Callable[[], Layer],
        make_optimizer: Callable[[Layer], Any] | None = None,
        loss_fn: Callable[..., Any] | None = None,
        **keywords: Any,
    ) -> distcore.Engine[Layer, Optimizer, Tensor]:
        """The training loop of a collective job. With no optimizer, the model is for inference only.

        Args:
            model: A Layer, or a function that makes one. A pipeline's is an ``nn.Sequential`` or a ``PipelineLayer``.
            make_optimizer: Takes the model, and returns an optimizer or ``(optimizer, scheduler)``.
            loss_fn: Takes the model and a batch's parts, and returns a mean or ``(sum, weight)``.
        """
        refusals = list(self.engine_limits(self.plan))
        if refusals:
            raise distcore.ConfigError(refusals)
        for keyword in keywords:
            message = "the paddle backend's engine() takes no such argument"
            raise distcore.ConfigError.of(keyword, message, "remove it", code="unsupported-setting")
        self.require_setup("engine()")
        from distcore_paddle.collective.engine import PaddleBackend

        return distcore.Engine(PaddleBackend(self, loss_fn), model, make_optimizer)

    @functools.cached_property
    def scaler(self) -> GradScaler | None:
        """The ``paddle.amp.GradScaler`` that fp16 needs, for a loop of your own; None at other precisions."""
        if self.plan.precision != "fp16":
            return None
        self.require_setup("scaler")
        from distcore_paddle.collective import prepared

        return prepared.make_scaler()

    def prepare(self, model: Layer, optimizer: Optimizer) -> tuple[Any, Any]:
        """fleet's wrapped model and optimizer, with the plan's precision and clipping.

        In the async, geo and gpubox modes only the optimizer is wrapped, for a script that drives fleet by itself.

        Args:
            model: The whole model. A pipeline's is a ``PipelineLayer``.
            optimizer: One of ``paddle.optimizer``'s classes, over the model's parameters.
        """
        self.require_setup("prepare()")
        if self._job is not None:
            return model, self._job.wrap(optimizer)
        from distcore_paddle.collective import prepared

        return prepared.prepare(self.plan, model, optimizer, self.scaler)

    def train_step(
        self,
        model: Layer,
        optimizer: Optimizer,
        inputs: Tensors,
        labels: Tensors,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
    ) -> float:
        """One step of the optimizer on this rank's share of a global batch, in the plan's micro-batches.

        Args:
            model: The model that ``prepare`` returned.
            optimizer: The optimizer that ``prepare`` returned.
            inputs: The model's argument, or a tuple of them.
            labels: A tensor or a tuple of them, for ``loss_fn``.
            loss_fn: Takes the outputs and the labels, and returns a mean. A pipeline uses its PipelineLayer's own.

        Returns:
            The share's mean loss.
        """
        self.require_setup("train_step()")
        if self._job is not None:
            raise distcore.LaunchError(f"train_step() is for collective jobs; {self.plan.strategy} uses minimize()")
        from distcore_paddle.collective import prepared

        key = (id(model), id(optimizer))
        if key not in self._prepared:
            self._prepared[key] = prepared.steps_for(self, model, optimizer, self.scaler)
        return self._prepared[key].train_step(inputs, labels, loss_fn)

    def minimize(
        self, loss: Variable, optimizer: Optimizer, *, resume_from: str | os.PathLike[str] | None = None
    ) -> Trainer:
        """Split the static program of ``loss`` between the roles. Every process calls it, with the same model.

        Args:
            loss: The variable to minimize.
            optimizer: SGD or Adam, which the servers apply; in geo, any optimizer.
            resume_from: A folder that ``Trainer.save`` wrote.
        """
        return self._server_job("minimize()").minimize(loss, optimizer, resume_from)

    def serve(self) -> None:
        """Run this server or heter worker until the trainers have finished. Call ``minimize`` first."""
        if self.is_worker:
            raise distcore.LaunchError("this process is a worker; call serve() only where not strategy.is_worker")
        self._server_job("serve()").serve()

    def _server_job(self, what: str) -> ServerJob:
        self.require_setup(what)
        if self._job is None:
            modes = ", ".join(settings.SERVER_MODES)
            raise distcore.LaunchError(
                f"{what} is for the strategies {modes}; a collective job uses prepare() or engine()"
            )
        return self._job


def _uses_servers(plan: PaddlePlan) -> bool:
    return plan.strategy in settings.SERVER_MODES
