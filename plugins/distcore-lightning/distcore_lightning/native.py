"""Put Lightning's strategies together from its classes and our mixins, for whichever copy of it is in use."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import distcore
from distcore_lightning import internals, loops, packages, placement, presets, sharding, zero
from distcore_lightning.membership import Adapter, Membership

#: For each of Lightning's classes: what goes in front of it under a Trainer, and under Fabric.
_MIXINS: dict[str, tuple[tuple[type, ...], tuple[type, ...]]] = {
    "SingleDeviceStrategy": ((loops.TrainerLoop, placement.OneDevice), (loops.FabricLoop, placement.OneDevice)),
    "DDPStrategy": ((loops.TrainerLoop, placement.Replicas), (loops.FabricLoop, placement.Replicas)),
    "DeepSpeedStrategy": ((zero.TrainerZero,), (zero.FabricZero,)),
    "ModelParallelStrategy": ((sharding.TrainerSharding,), (sharding.FabricSharding,)),
    "ClusterEnvironment": ((Adapter,), (Adapter,)),
}


@functools.cache
def _class(package: str, name: str) -> Any:
    home = "plugins.environments" if name == "ClusterEnvironment" else "strategies"
    base = getattr(importlib.import_module(f"{package}.{home}"), name)
    namespace = {"package": package, "__module__": __name__, "__qualname__": f"{package.replace('.', '-')}:{name}"}
    return type(base)(name, (*_MIXINS[name][package in packages.FABRIC], base), namespace)


def __getattr__(qualname: str) -> Any:
    """How pickle finds the classes, as when a data loader's worker is spawned with a reference to the Trainer."""
    package, _, name = qualname.partition(":")
    if name not in _MIXINS:
        raise AttributeError(f"module {__name__!r} has no attribute {qualname!r}")
    return _class(package.replace("-", "."), name)


def build(
    membership: Membership, package: str, parallelize_fn: Any = None, family: presets.Family | None = None
) -> Any:
    """A new strategy from ``package``."""
    internals.require_known_version(package)
    plan = membership.strategy.plan
    family = family or presets.family_of(plan)
    if family == "single_device":
        native = _class(package, "SingleDeviceStrategy")()
    elif family == "ddp":
        keywords = presets.DDP.get(presets.name_of(plan), {})
        native = _class(package, "DDPStrategy")(start_method="fork" if membership.forks else "popen", **keywords)
    elif family == "deepspeed":
        native = _class(package, "DeepSpeedStrategy")(**zero.prepare(plan))
    else:
        keywords = {"parallelize_fn": sharding.Parallelize(parallelize_fn)} if package in packages.FABRIC else {}
        native = _class(package, "ModelParallelStrategy")(
            data_parallel_size=plan.parallel.data_parallel,
            tensor_parallel_size=plan.parallel.model_parallel,
            **keywords,
        )
    native.membership = membership
    native.cluster_environment = _class(package, "ClusterEnvironment")(membership)
    placement.announce(membership.reading)
    return native


def visible_devices(plan: distcore.Plan, environment: distcore.ClusterEnvironment, procs: int) -> int | list[int]:
    """Lightning's ``devices``. A scheduler may show each task one GPU, and Lightning refuses to be given more."""
    if plan.resources.accelerator == "cpu" or not environment.creates_processes_externally:
        return procs
    import torch

    return [environment.device_index or 0] if 0 < torch.cuda.device_count() < procs else procs
