"""Combine Lightning's strategy classes with our mixins, for whichever copy of Lightning the script uses."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, cast

import torch

import distcore
from distcore_lightning import internals, packages
from distcore_lightning.callbacks.resuming import Resuming
from distcore_lightning.callbacks.supervision import Supervision
from distcore_lightning.config import presets, settings
from distcore_lightning.strategies import ddp, placement, sharding, zero, zero_loops
from distcore_lightning.strategies.cluster import EnvironmentAdapter
from distcore_lightning.strategies.fabric import FabricLoop
from distcore_lightning.strategies.trainer import TrainerLoop

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy

#: For each class that is built here, its mixins under a Trainer and under Fabric.
_MIXINS: dict[str, tuple[tuple[type, ...], tuple[type, ...]]] = {
    "SingleDeviceStrategy": ((TrainerLoop, placement.OneDevice), (FabricLoop, placement.OneDevice)),
    "DDPStrategy": ((ddp.TrainerReplicas,), (ddp.FabricReplicas,)),
    "DeepSpeedStrategy": ((zero_loops.TrainerZero,), (zero_loops.FabricZero,)),
    "ModelParallelStrategy": ((sharding.TrainerSharding,), (sharding.FabricSharding,)),
    "ClusterEnvironment": ((EnvironmentAdapter,), (EnvironmentAdapter,)),
    "DistcoreResuming": ((Resuming,), ()),
    "DistcoreSupervision": ((Supervision,), ()),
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
    return type(base)(name, (*_MIXINS[name][package in packages.FABRIC], base), namespace)


def __getattr__(qualname: str) -> Any:
    """Let pickle find the classes, as when a data loader's worker is spawned with a reference to the Trainer."""
    package, _, name = qualname.partition(":")
    if name not in _MIXINS:
        raise AttributeError(f"module {__name__!r} has no attribute {qualname!r}")
    return _extended_class(package.replace("-", "."), name)


def build_strategy(
    owner: LightningStrategy,
    package: str,
    parallelize_fn: sharding.ParallelizeFunction | None = None,
    family: presets.Family | None = None,
) -> placement.Configured:
    """A new Lightning strategy from ``package``, of the ``family`` that the plan calls for unless one is given."""
    internals.require_known_version(package)
    plan = owner.plan
    membership = owner._membership
    family = family or presets.family_of(plan)
    if family == "single_device":
        make_ddp = functools.partial(build_strategy, owner, package, family="ddp")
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
    native.owner = owner
    native.cluster_environment = _extended_class(package, "ClusterEnvironment")(membership)
    if package in packages.TRAINER:
        native.resuming = _extended_class(package, "DistcoreResuming")()
        # A notebook waits for its forks' results, and would wait for ever if they exited on a signal.
        native.supervision = _extended_class(package, "DistcoreSupervision")(owner, not membership.forks_ranks)
    placement.set_rank_zero_only(membership.position)
    return cast("placement.Configured", native)


def visible_devices(plan: distcore.Plan, environment: distcore.ClusterEnvironment, procs: int) -> int | list[int]:
    """Lightning's ``devices``. A scheduler may show each task one GPU, and Lightning refuses to be given more."""
    if plan.resources.accelerator == "cpu" or not environment.creates_processes_externally:
        return procs
    return [environment.device_index or 0] if 0 < torch.cuda.device_count() < procs else procs
