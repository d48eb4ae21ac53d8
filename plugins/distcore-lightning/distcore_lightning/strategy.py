"""The ``lightning`` backend: a Plan as the keywords of a Trainer or of Fabric, or as an Engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import distcore
from distcore_lightning import folders, packages
from distcore_lightning.config import checks, presets, settings
from distcore_lightning.job import LightningJob

if TYPE_CHECKING:
    import torch
    from lightning_fabric import Fabric
    from torch.distributed.device_mesh import DeviceMesh

    from distcore_lightning.engine import FabricEngine
    from distcore_lightning.layouts.devices import Configured
    from distcore_torch import Backend


class LightningStrategy(LightningJob):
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

    def __init__(self, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> None:
        super().__init__(plan, environment)
        folders.teach_load_from_checkpoint()

    @classmethod
    def choose_preset(cls, plan: distcore.Plan) -> str | None:
        return None if presets.family_of(plan) == "single_device" else presets.name_of(plan)

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        return list(checks.check(plan))

    def describe(self) -> Mapping[str, Any]:
        plan = self.plan
        family = presets.family_of(self.plan)
        description = {"strategy": presets.name_of(plan), **settings.placement_keywords(plan, self.environment)}
        description |= settings.loop_keywords(plan)
        description["collective_timeout"] = self.group_timeout.total_seconds()
        options = settings.torch_options(plan)
        if options:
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
        if self.membership.forks_ranks and self.plan.world_size > 1:
            message = "an Engine cannot run on ranks that are forked for each call"
            hint = "put the code in a script, and use the preset ddp"
            raise distcore.ConfigError(distcore.Finding.error("unsupported-preset", "strategy", message, hint))
        from distcore_lightning import engine

        if presets.family_of(self.plan) == "deepspeed":
            return engine.deepspeed_backend_class()
        return engine.TorchFabricBackend

    def trainer_kwargs(self, *, package: str | None = None, exact_resume: bool = True) -> dict[str, Any]:
        """The keywords for one ``Trainer``: ``native`` for the first, and a new strategy for each later one.

        Args:
            package: ``pytorch_lightning`` or ``lightning.pytorch``; by default, the one that the script uses.
            exact_resume: Whether to refuse a resume that would repeat or miss some of an epoch's samples. With False,
                such a resume goes on with a warning.
        """
        package = packages.choose(packages.TRAINER, package)
        native = vars(self).get("native")
        if native is None or native.package != package or native.accelerator is not None:
            native = self._build(package)
            vars(self).setdefault("native", native)
        native.resuming.data.is_exact = exact_resume
        return self._keywords(native) | settings.loop_keywords(self.plan)

    def fabric_kwargs(
        self, *, package: str | None = None, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None
    ) -> dict[str, Any]:
        """The keywords for one ``Fabric``, which takes no accumulation or clipping: see ``fabric_step``.

        Args:
            package: ``lightning_fabric`` or ``lightning.fabric``; by default, the one that the script uses.
            parallelize_fn: Takes ``(model, mesh)``, splits the model's layers and returns it. Only ``fsdp2`` calls it.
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

        Args:
            fabric: A Fabric that was made with ``fabric_kwargs()``.
            model: The model that ``fabric.setup`` returned.
            optimizer: Its optimizer, which steps at every ``batch.accumulation``-th call.
            compute_loss: Runs the forward pass, and returns the micro-batch's mean loss.
            last: Whether this is an epoch's last batch. The optimizer then steps on the mean of the shorter window.
        """
        if not hasattr(fabric.strategy, "train_on_micro_batch"):
            raise distcore.ConfigError("fabric_step() needs a Fabric that was made with fabric_kwargs()")
        loss: torch.Tensor = fabric.strategy.train_on_micro_batch(fabric, model, optimizer, compute_loss, last)
        return loss

    def _build(self, package: str, parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None) -> Configured:
        os.environ.update(self.plan.env)  # a framework reads some, such as CUDA_VISIBLE_DEVICES, when it is imported
        with self.importing_framework():
            from distcore_lightning.build import build_strategy

            return build_strategy(self, package, parallelize_fn)

    def _keywords(self, native: Configured) -> dict[str, Any]:
        from distcore_lightning.build import keywords_for

        return keywords_for(native)
