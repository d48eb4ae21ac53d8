"""The backend: a plan as a ``fleet.DistributedStrategy``, and the job that trains with it."""

from __future__ import annotations

import functools
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import distcore
from distcore_paddle import capabilities, processes, settings
from distcore_paddle.environment import HETER_WORKERS, SERVERS
from distcore_paddle.options import PaddleOptions
from distcore_paddle.parameter_server.tables import read_tables

if TYPE_CHECKING:
    from distcore_paddle.parameter_server.server_job import ServerJob
    from distcore_paddle.parameter_server.trainer import Trainer

T = TypeVar("T")


class PaddleStrategy(distcore.Strategy):
    """PaddlePaddle's fleet. Collective jobs use ``prepare``; parameter-server jobs use ``minimize`` and ``serve``."""

    name = "paddle"
    Options = PaddleOptions
    frameworks = ("paddle",)
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {name: {} for name in ("collective", *settings.SERVER_MODES)}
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
    )
    _job: ServerJob | None = None

    @classmethod
    def choose_preset(cls, plan: distcore.Plan) -> str:
        if plan.options.heter_workers:
            return "heter"
        if plan.options.servers:
            return "async" if plan.options.geo_step is None else "geo"
        return "collective"

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterator[distcore.Finding]:
        yield from read_tables(plan.options.table_parameters)[1]
        yield from (settings.check_server_mode if _uses_servers(plan) else settings.check_collective)(plan)

    @classmethod
    def spare_ports(cls, options: Any, workers: int) -> int:
        return processes.count_ports(options, workers)

    @classmethod
    def processes(cls, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        arrange = processes.server_mode_processes if _uses_servers(plan) else processes.collective_processes
        return list(arrange(plan, environment))

    def _settings(self) -> dict[str, Any]:
        return (settings.server_settings if _uses_servers(self.plan) else settings.collective_settings)(self.plan)

    def describe(self) -> Mapping[str, Any]:
        return self._settings()

    def build_native(self) -> Any:
        from paddle.distributed import fleet

        capabilities.require_working_protobuf()
        native = fleet.DistributedStrategy()
        for name, value in distcore.expand(self._settings()).items():
            if name == "fs_client_param" and isinstance(value["passwd"], distcore.Secret):
                value["passwd"] = value["passwd"].reveal()
            setattr(native, name, value)
        if not self.environment.creates_processes_externally:
            message = f"no cluster was found, so this process is alone; for a distributed job, use: {self._command()}"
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
        environment, accelerator = self.environment, self.plan.resources.accelerator
        if environment.role == "server" or (self.plan.strategy == "heter" and self.is_worker):
            return "cpu"
        index = environment.device_index if self.is_worker else 0
        with self.importing_framework():
            return capabilities.choose_device(
                accelerator, index, is_selected=environment.name in ("paddle", "distcore")
            )

    def setup(self) -> None:
        if _uses_servers(self.plan):
            self._require_servers()
            native = self.native
            from distcore_paddle.parameter_server.server_job import ServerJob

            self._job = ServerJob(self, native, has_servers=self._has_servers)
            return
        if not self.is_worker:
            raise distcore.LaunchError(
                f"this process was started as a {self.environment.role}, but the strategy is collective; "
                f"choose one of {', '.join(settings.SERVER_MODES)}"
            )
        if self.device == "cpu" and (missing := list(capabilities.missing_on_cpu(self.plan))):
            raise distcore.ConfigError(missing)
        from distcore_paddle.collective import training

        training.join(self.environment, self.native, self.device, self.join_timeout)

    def _require_servers(self) -> None:
        mode, options = self.plan.strategy or "", self.plan.options
        if not (self.is_distributed or options.servers or options.heter_workers or mode == "gpubox"):
            return  # a lone process trains locally, on any build
        if missing := list(capabilities.missing_for_servers(mode)):
            raise distcore.ConfigError(missing)
        if not self._has_servers or (mode == "heter") != bool(os.environ.get(HETER_WORKERS)):
            roles = "servers and heter workers" if mode == "heter" else "servers (and no heter worker)"
            raise distcore.LaunchError(
                f"{mode} needs {roles}, which {self.environment.name} did not start; "
                f"on each node, use: {self._command()}"
            )

    def _command(self) -> str:
        script = shlex.join(sys.argv) if sys.argv[0] not in ("", "-", "-c") else "SCRIPT"
        counts = {name: getattr(self.plan.options, name) for name in ("servers", "heter_workers", "geo_step")}
        flags = "".join(f"--set paddle.{name}={count} " for name, count in counts.items() if count)
        workers = max(self.plan.resources.procs_per_node or 0, 1 if self.plan.strategy == "gpubox" else 2)
        return f"distcore run --backend paddle --strategy {self.plan.strategy} {flags}-n {workers} {script}"

    def teardown(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.leave(self.is_failing)
        elif self.is_distributed:
            from distcore_paddle.collective import training

            training.leave(self.is_failing)

    def all_gather(self, value: T) -> list[T]:
        if not self.is_worker:
            raise distcore.LaunchError(
                f"collectives are for workers, and this is a {self.environment.role}; "
                "call strategy.serve() where not strategy.is_worker"
            )
        if self.environment.world_size == 1:
            return [value]
        self._require_setup("a collective")
        if self._job is not None:
            return self._job.all_gather(value)
        from distcore_paddle.collective import training

        return training.all_gather(value)

    @functools.cached_property
    def scaler(self) -> Any:
        """The ``paddle.amp.GradScaler`` that fp16 needs, for a loop of your own; None at other precisions."""
        if self.plan.precision != "fp16":
            return None
        self._require_setup("scaler")
        from distcore_paddle.collective import training

        return training.make_scaler()

    def prepare(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        """fleet's wrapped model and optimizer, with the plan's precision and clipping.

        In the async, geo and gpubox modes only the optimizer is wrapped, for a script that drives fleet by itself.
        """
        self._require_setup("prepare()")
        if self._job is not None:
            return model, self._job.wrap(optimizer)
        from distcore_paddle.collective import training

        return training.prepare(self.plan, model, optimizer, self.scaler)

    def train_step(
        self, model: Any, optimizer: Any, inputs: Any, labels: Any, loss_fn: Callable[[Any, Any], Any] | None = None
    ) -> float:
        """One step of the optimizer on this rank's share of a global batch, in the plan's micro-batches.

        ``inputs`` and ``labels`` are tensors or tuples of them. ``loss_fn(outputs, labels)`` gives a mean; a pipeline
        uses its PipelineLayer's own. The result is the share's mean loss.
        """
        self._require_setup("train_step()")
        if self._job is not None:
            raise distcore.LaunchError(f"train_step() is for collective jobs; {self.plan.strategy} uses minimize()")
        if loss_fn is None and self.plan.parallel.pipeline_stage == 1:
            raise TypeError("train_step() needs loss_fn, unless the model is a pipeline")
        from distcore_paddle.collective import training

        return training.train_step(self.plan, model, optimizer, inputs, labels, loss_fn, self.scaler)

    def minimize(self, loss: Any, optimizer: Any, *, resume_from: str | os.PathLike[str] | None = None) -> Trainer:
        """Split the static program of ``loss`` between the roles. Every process calls it, with the same model.

        ``resume_from`` is a folder that ``Trainer.save`` wrote.
        """
        return self._server_job("minimize()").minimize(loss, optimizer, resume_from)

    def serve(self) -> None:
        """Do a server's or a heter worker's part, until the trainers have finished. It follows ``minimize``."""
        if self.is_worker:
            raise distcore.LaunchError("this process is a worker; call serve() only where not strategy.is_worker")
        self._server_job("serve()").serve()

    def _server_job(self, what: str) -> ServerJob:
        self._require_setup(what)
        if self._job is None:
            modes = ", ".join(settings.SERVER_MODES)
            raise distcore.LaunchError(f"{what} is for the strategies {modes}; a collective job uses prepare()")
        return self._job

    def _require_setup(self, what: str) -> None:
        if not self.is_set_up:
            raise distcore.LaunchError(f"{what} was used outside the job; use it inside `with strategy:`")


def _uses_servers(plan: distcore.Plan) -> bool:
    return plan.strategy in settings.SERVER_MODES
