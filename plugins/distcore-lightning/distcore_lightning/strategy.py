"""A Plan as a Lightning strategy, and as the keywords of a Trainer or of Fabric."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import distcore
from distcore_lightning import checks, presets, settings
from distcore_torch import ProcessGroupStrategy

if TYPE_CHECKING:
    from distcore_lightning.membership import Membership

T = TypeVar("T")


class LightningStrategy(ProcessGroupStrategy):
    """The ``lightning`` backend. Calling ``setup()`` is optional: a Trainer or Fabric does it when it starts."""

    name = "lightning"
    unsupported_presets = presets.UNSUPPORTED
    presets = presets.PRESETS
    supports = (
        "batch",
        "gradient_clipping",
        "parallel.model_parallel",
        "parallel.offload",
        "parallel.shard_size",
        "parallel.zero_stage",
        "precision",
    )
    extra_sections = ("deepspeed",)
    frameworks = ("pytorch_lightning", "lightning", "lightning_fabric", "torch")
    starts_own_ranks = True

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

    def describe(self) -> Mapping[str, Any]:
        plan, family = self.plan, presets.family_of(self.plan)
        description = {"strategy": presets.name_of(plan), **self._placement(), **settings.loop_keywords(plan)}
        if family == "deepspeed":
            description["config"] = settings.deepspeed_config(plan)
        elif family == "fsdp2":
            description["data_parallel_size"] = plan.parallel.data_parallel
            description["tensor_parallel_size"] = plan.parallel.model_parallel
        return description

    def build_native(self) -> Any:
        from distcore_lightning import packages

        return self._build(packages.choose(packages.TRAINER))

    def trainer_kwargs(self, *, package: str | None = None) -> dict[str, Any]:
        """The keywords for one ``Trainer``: ``native`` for the first, and a new strategy for each later one.

        ``package`` is ``pytorch_lightning`` or ``lightning.pytorch``; by default, the one that the script uses.
        """
        from distcore_lightning import packages

        package = packages.choose(packages.TRAINER, package)
        native = vars(self).get("native")
        if native is None or native.package != package or native.accelerator is not None:
            native = self._build(package)
            vars(self).setdefault("native", native)
        return self._keywords(native) | settings.loop_keywords(self.plan)

    def fabric_kwargs(
        self, *, package: str | None = None, parallelize_fn: Callable[[Any, Any], Any] | None = None
    ) -> dict[str, Any]:
        """The keywords for one ``Fabric``, which takes no accumulation or clipping: see ``fabric_step``.

        ``package`` is ``lightning_fabric`` or ``lightning.fabric``; by default, the one that the script uses.
        ``parallelize_fn(model, mesh)`` splits the model's layers, and is called under ``fsdp2`` alone.
        """
        from distcore_lightning import packages

        return self._keywords(self._build(packages.choose(packages.FABRIC, package), parallelize_fn))

    def fabric_step(self, fabric: Any, model: Any, optimizer: Any, compute_loss: Callable[[], Any]) -> Any:
        """Train on one micro-batch, with the config's accumulation and clipping, and give its detached loss.

        ``compute_loss()`` runs the forward pass. The optimizer steps at every ``batch.accumulation``-th call.
        """
        if not hasattr(fabric.strategy, "take_micro_batch"):
            raise distcore.ConfigError("fabric_step() needs a Fabric that was made with fabric_kwargs()")
        return fabric.strategy.take_micro_batch(fabric, model, optimizer, compute_loss)

    def setup(self) -> None:
        membership = self._membership
        membership.refresh()
        if membership.forks:  # a look at the devices here could spoil them for the forks
            return
        _ = self.device  # raises for a missing framework or GPU, before any rank is started
        if not membership.is_rank and self.plan.world_size > 1:
            membership.expect(*settings.shape(self.plan, self.environment))
            membership.start()
        if self.environment.world_size > 1:
            self._join_group()

    def teardown(self) -> None:
        from distcore_lightning.membership import forget_group

        if "torch" in sys.modules:  # a process that only waits for its forks may not have imported it
            super().teardown()
            forget_group()

    def all_gather(self, value: T) -> list[T]:
        return [value] if self._is_alone() else super().all_gather(value)

    def all_reduce(self, value: float, op: str = "sum") -> float:
        return distcore.Strategy.all_reduce(self, value, op) if self._is_alone() else super().all_reduce(value, op)

    def should_stop(self) -> bool:
        from distcore_lightning import internals

        if threading.current_thread() is threading.main_thread():
            internals.release_stop_signals()
        return super().should_stop()

    @functools.cached_property
    def _membership(self) -> Membership:
        from distcore_lightning.membership import Membership

        return Membership(self)

    @property
    def _rank(self) -> int | None:
        """A process that has yet to start its node's ranks will be the first of them."""
        if self.environment.creates_processes_externally:
            return self.environment.global_rank
        procs, nodes = settings.shape(self.plan, self.environment)
        return procs * (settings.node_rank(self.environment, nodes) or 0)

    def _is_alone(self) -> bool:
        """The process that forks a notebook's ranks has no peers of its own."""
        self._membership.refresh()
        return self._membership.forks

    def _join_group(self) -> None:
        """``setup()`` may have run before this process knew its rank."""
        os.environ.update(self.variables())
        super().setup()

    def _build(self, package: str, parallelize_fn: Callable[[Any, Any], Any] | None = None) -> Any:
        from distcore_lightning import native

        self._membership.refresh()
        os.environ.update(self.plan.env)  # a Trainer reads some, such as CUDA_VISIBLE_DEVICES, as soon as it is made
        with self.importing_framework():
            return native.build(self._membership, package, parallelize_fn)

    def _placement(self) -> dict[str, Any]:
        devices, nodes = settings.shape(self.plan, self.environment)
        keywords = {"accelerator": self.plan.resources.accelerator, "devices": devices, "num_nodes": nodes}
        return keywords | ({"precision": precision} if (precision := settings.precision(self.plan)) else {})

    def _keywords(self, strategy: Any) -> dict[str, Any]:
        from distcore_lightning import native

        keywords = {"strategy": strategy, **self._placement()}
        return keywords | {"devices": native.visible_devices(self.plan, self.environment, keywords["devices"])}
