"""The ``lightning`` backend: a Plan as the keywords of a Trainer or of Fabric, or as an Engine."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import distcore
from distcore_lightning import internals, packages
from distcore_lightning.config import checks, presets, settings
from distcore_lightning.ranks.membership import Membership, reset_deepspeed_groups
from distcore_torch import EngineStrategy

if TYPE_CHECKING:
    import torch
    from lightning_fabric import Fabric
    from torch.distributed.device_mesh import DeviceMesh

    from distcore_lightning.engine import FabricEngine
    from distcore_lightning.strategies.placement import Configured
    from distcore_torch import Backend

T = TypeVar("T")
#: Lightning's timeout for a collective. torch's own is 10 minutes on NCCL.
_DEFAULT_TIMEOUT = timedelta(minutes=30)


class LightningStrategy(EngineStrategy):
    """The ``lightning`` backend. Calling ``setup()`` is optional: a Trainer or Fabric does it when it starts."""

    name = "lightning"
    unsupported_presets = presets.UNSUPPORTED
    presets = presets.PRESETS
    supports = (
        "batch",
        "collective_timeout",
        "gradient_clipping",
        "parallel.model_parallel",
        "parallel.offload",
        "parallel.shard_size",
        "parallel.zero_stage",
        "precision",
    )
    extra_sections = ("deepspeed", "torch")
    frameworks = ("pytorch_lightning", "lightning", "lightning_fabric", "torch")
    starts_own_ranks = True

    def __init__(self, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> None:
        self._membership = Membership(plan, environment)
        #: How often the script has called ``should_stop()``. A Trainer leaves stopping to a script that polls.
        self._script_polls = 0
        super().__init__(plan, environment)

    @property
    def plan(self) -> distcore.Plan:
        """The job's plan. It is made again when Lightning starts the ranks itself."""
        return self._membership.plan

    @plan.setter
    def plan(self, plan: distcore.Plan) -> None:
        self._membership.plan = plan

    @property
    def environment(self) -> distcore.ClusterEnvironment:
        """Where this process runs. It becomes ``lightning`` when Lightning starts the ranks itself."""
        return self._membership.environment

    @environment.setter
    def environment(self, environment: distcore.ClusterEnvironment) -> None:
        self._membership.environment = environment

    @classmethod
    def choose_preset(cls, plan: distcore.Plan) -> str | None:
        return None if presets.family_of(plan) == "single_device" else presets.name_of(plan)

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        return list(checks.check(plan))

    @property
    def is_main(self) -> bool:
        return self.is_worker and self._rank == 0

    @property
    def data_rank(self) -> int | None:
        return None if self._rank is None else self.plan.layout.coordinates(self._rank)["data"]

    @property
    def group_timeout(self) -> timedelta:
        """The ``timeout`` of every process group: ``collective_timeout``, or Lightning's 30 minutes."""
        return super().group_timeout or _DEFAULT_TIMEOUT

    def describe(self) -> Mapping[str, Any]:
        plan = self.plan
        family = presets.family_of(self.plan)
        description = {"strategy": presets.name_of(plan), **self._placement(), **settings.loop_keywords(plan)}
        description["collective_timeout"] = self.group_timeout.total_seconds()
        if options := settings.torch_options(plan):
            description["torch"] = options
        if family == "deepspeed":
            from distcore_deepspeed import hide_secrets

            description["config"] = hide_secrets(settings.deepspeed_config(plan))
        elif family == "fsdp2":
            description["data_parallel_size"] = plan.parallel.data_parallel
            description["tensor_parallel_size"] = plan.parallel.model_parallel
        return description

    def build_native(self) -> Any:
        return self._build(packages.choose(packages.TRAINER))

    def engine_class(self) -> type[FabricEngine]:
        from distcore_lightning.engine import FabricEngine

        return FabricEngine

    def backend_class(self) -> type[Backend]:
        if self._membership.forks_ranks and self.plan.world_size > 1:
            message = "an Engine cannot run on ranks that are forked for each call"
            hint = "put the code in a script, and use the preset ddp"
            raise distcore.ConfigError(distcore.Finding.error("unsupported-preset", "strategy", message, hint))
        from distcore_lightning import engine

        if presets.family_of(self.plan) == "deepspeed":
            return engine.deepspeed_backend_class()
        return engine.TorchFabricBackend

    def trainer_kwargs(self, *, package: str | None = None) -> dict[str, Any]:
        """The keywords for one ``Trainer``: ``native`` for the first, and a new strategy for each later one.

        ``package`` is ``pytorch_lightning`` or ``lightning.pytorch``; by default, the one that the script uses.
        """
        package = packages.choose(packages.TRAINER, package)
        native = vars(self).get("native")
        if native is None or native.package != package or native.accelerator is not None:
            native = self._build(package)
            vars(self).setdefault("native", native)
        return self._keywords(native) | settings.loop_keywords(self.plan)

    def fabric_kwargs(
        self, *, package: str | None = None, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None
    ) -> dict[str, Any]:
        """The keywords for one ``Fabric``, which takes no accumulation or clipping: see ``fabric_step``.

        ``package`` is ``lightning_fabric`` or ``lightning.fabric``; by default, the one that the script uses.
        ``parallelize_fn(model, mesh)`` splits the model's layers, and is called under ``fsdp2`` alone.
        """
        return self._keywords(self._build(packages.choose(packages.FABRIC, package), parallelize_fn))

    def fabric_step(
        self,
        fabric: Fabric,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        compute_loss: Callable[[], torch.Tensor],
        *,
        last: bool = False,
    ) -> torch.Tensor:
        """Train on one micro-batch, with the config's accumulation and clipping, and return its detached loss.

        ``compute_loss()`` runs the forward pass. The optimizer steps at every ``batch.accumulation``-th call, and
        at a call with ``last=True``, which marks an epoch's last batch.
        """
        if not hasattr(fabric.strategy, "train_on_micro_batch"):
            raise distcore.ConfigError("fabric_step() needs a Fabric that was made with fabric_kwargs()")
        loss: torch.Tensor = fabric.strategy.train_on_micro_batch(fabric, model, optimizer, compute_loss, last)
        return loss

    def setup(self) -> None:
        membership = self._membership
        membership.refresh()
        if membership.forks_ranks:  # touching a GPU here would make it unusable in the forks
            return
        _ = self.device  # raises for a missing framework or GPU, before any rank is started
        if not membership.is_rank and self.plan.world_size > 1:
            membership.prepare_to_start(*settings.devices_and_nodes(self.plan, self.environment))
            membership.start_ranks(self.join_timeout)
        if self.environment.world_size > 1:
            self._join_group()

    def teardown(self) -> None:
        if "torch" in sys.modules:  # a process that only waits for its forks may not have imported it
            super().teardown()
            reset_deepspeed_groups()

    def all_gather(self, value: T) -> list[T]:
        return [value] if self._is_alone() else super().all_gather(value)

    def all_reduce(self, value: float, op: str = "sum") -> float:
        return distcore.Strategy.all_reduce(self, value, op) if self._is_alone() else super().all_reduce(value, op)

    def should_stop(self) -> bool:
        self._script_polls += 1
        return self._poll_stop_signals()

    def _poll_stop_signals(self) -> bool:
        if threading.current_thread() is threading.main_thread():
            internals.release_stop_signals()
        return super().should_stop()

    @property
    def _rank(self) -> int | None:
        """A process that has yet to start its node's ranks will be the first of them."""
        if self.environment.creates_processes_externally:
            return self.environment.global_rank
        procs, nodes = settings.devices_and_nodes(self.plan, self.environment)
        return procs * (settings.node_rank(self.environment, nodes) or 0)

    def _is_alone(self) -> bool:
        """The process that forks a notebook's ranks has no peers of its own."""
        self._membership.refresh()
        return self._membership.forks_ranks

    def _join_on(self, device: torch.device) -> None:
        """Join the process group when Lightning starts on ``device``, whether or not the script called ``setup()``."""
        import torch.distributed as dist

        self._membership.recognize_fork()
        self.device = device
        self.setup()
        if not dist.is_initialized():
            self._join_group()
        if dist.get_world_size() != (world_size := self._membership.position.world_size):
            raise distcore.LaunchError(
                f"torch's process group has {dist.get_world_size()} ranks, but this job has {world_size}; "
                "leave init_process_group() to distcore"
            )

    def _join_group(self) -> None:
        os.environ.update(self.variables())  # setup() may have exported them before this process knew its rank
        super().setup()

    def _build(self, package: str, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None) -> Configured:
        self._membership.refresh()
        os.environ.update(self.plan.env)  # a Trainer reads some, such as CUDA_VISIBLE_DEVICES, as soon as it is made
        with self.importing_framework():
            from distcore_lightning.strategies.build import build_strategy

            return build_strategy(self, package, parallelize_fn)

    def _placement(self) -> dict[str, Any]:
        devices, nodes = settings.devices_and_nodes(self.plan, self.environment)
        keywords = {"accelerator": self.plan.resources.accelerator, "devices": devices, "num_nodes": nodes}
        return keywords | ({"precision": precision} if (precision := settings.precision(self.plan)) else {})

    def _keywords(self, strategy: Configured) -> dict[str, Any]:
        from distcore_lightning.strategies.build import visible_devices

        keywords = {"strategy": strategy, **self._placement()}
        return keywords | {"devices": visible_devices(self.plan, self.environment, keywords["devices"])}
