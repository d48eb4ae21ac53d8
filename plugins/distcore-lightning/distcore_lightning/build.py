"""Combine Lightning's strategy classes with our mixins, for whichever copy of Lightning the script uses."""

from __future__ import annotations

import functools
import importlib
from typing import Any, cast

import torch

from distcore_lightning import folders, internals, packages
from distcore_lightning.config import presets, settings
from distcore_lightning.fabric import layouts as fabric_layouts
from distcore_lightning.fabric.zero import FabricZero
from distcore_lightning.job import LightningJob
from distcore_lightning.layouts import devices, zero
from distcore_lightning.layouts.cluster import EnvironmentAdapter
from distcore_lightning.trainer import layouts as trainer_layouts
from distcore_lightning.trainer.resuming import Resuming
from distcore_lightning.trainer.supervision import Supervision
from distcore_lightning.trainer.zero import TrainerZero

#: For each class that is built here, its mixin.
_TRAINER_MIXINS: dict[str, type] = {
    "SingleDeviceStrategy": trainer_layouts.TrainerAlone,
    "DDPStrategy": trainer_layouts.TrainerReplicas,
    "DeepSpeedStrategy": TrainerZero,
    "ModelParallelStrategy": trainer_layouts.TrainerSharding,
    "ClusterEnvironment": EnvironmentAdapter,
    "DistcoreResuming": Resuming,
    "DistcoreSupervision": Supervision,
}
_FABRIC_MIXINS: dict[str, type] = {
    "SingleDeviceStrategy": fabric_layouts.FabricAlone,
    "DDPStrategy": fabric_layouts.FabricReplicas,
    "DeepSpeedStrategy": FabricZero,
    "ModelParallelStrategy": fabric_layouts.FabricSharding,
    "ClusterEnvironment": EnvironmentAdapter,
}
#: The module and name of the base class, where it is not the strategy of the same name.
_BASES = {
    "ClusterEnvironment": ("plugins.environments", "ClusterEnvironment"),
    "DistcoreResuming": ("callbacks", "Callback"),
    "DistcoreSupervision": ("callbacks", "Callback"),
}


@functools.cache
def _extended_class(package: str, name: str) -> Any:
    module, base_name = _BASES.get(name, ("strategies", name))
    base = getattr(importlib.import_module(f"{package}.{module}"), base_name)
    namespace = {"package": package, "__module__": __name__, "__qualname__": f"{package.replace('.', '-')}:{name}"}
    mixin = _FABRIC_MIXINS[name] if package in packages.FABRIC else _TRAINER_MIXINS[name]
    internals.require_overridden(mixin, base)
    return type(base)(name, (mixin, base), namespace)


def __getattr__(qualname: str) -> Any:
    """Let pickle find the classes, as when a data loader's worker is spawned with a reference to the Trainer."""
    package, _, name = qualname.partition(":")
    if name not in _TRAINER_MIXINS:
        raise AttributeError(f"module {__name__!r} has no attribute {qualname!r}")
    return _extended_class(package.replace("-", "."), name)


def build_strategy(
    job: LightningJob,
    package: str,
    parallelize_fn: fabric_layouts.ParallelizeFunction | None = None,
    family: presets.Family | None = None,
) -> devices.Configured:
    """A new Lightning strategy from ``package``, of the ``family`` that the plan calls for unless one is given."""
    internals.require_known_version(package)
    folders.teach_load_from_checkpoint()
    membership = job.membership
    membership.refresh()
    plan = job.plan
    family = family or presets.family_of(plan)
    if family == "single_device":
        make_ddp = functools.partial(build_strategy, job, package, family="ddp")
        native = _extended_class(package, "SingleDeviceStrategy")(make_ddp)
    elif family == "ddp":
        start_method = "fork" if membership.forks_ranks else "popen"
        keywords = dict(presets.DDP.get(presets.name_of(plan), {}))
        if settings.torch_options(plan).get("find_unused_parameters"):
            keywords["find_unused_parameters"] = True
        native = _extended_class(package, "DDPStrategy")(start_method=start_method, **keywords)
    elif family == "deepspeed":
        native = _extended_class(package, "DeepSpeedStrategy")(**zero.prepare(plan))
    else:
        fabric_only = {"parallelize_fn": parallelize_fn} if package in packages.FABRIC else {}
        native = _extended_class(package, "ModelParallelStrategy")(
            data_parallel_size=plan.parallel.data_parallel,
            tensor_parallel_size=plan.parallel.model_parallel,
            **fabric_only,
        )
    native.job = job
    native.cluster_environment = _extended_class(package, "ClusterEnvironment")(membership)
    if package in packages.TRAINER:
        native.resuming = _extended_class(package, "DistcoreResuming")(job)
        # A notebook waits for its forks' results, and would wait for ever if they exited on a signal.
        native.supervision = _extended_class(package, "DistcoreSupervision")(job, not membership.forks_ranks)
    devices.set_rank_zero_only(membership.position)
    return cast("devices.Configured", native)


def keywords_for(native: devices.Configured) -> dict[str, Any]:
    """The keywords that give a Trainer or Fabric this strategy."""
    environment = native.job.environment
    keywords = {"strategy": native, **settings.placement_keywords(native.plan, environment)}
    # A scheduler may show each task one GPU, and Lightning refuses to be given more.
    may_use_gpus = native.plan.resources.accelerator != "cpu" and environment.creates_processes_externally
    if may_use_gpus and 0 < torch.cuda.device_count() < keywords["devices"]:
        keywords["devices"] = [environment.device_index or 0]
    return keywords
