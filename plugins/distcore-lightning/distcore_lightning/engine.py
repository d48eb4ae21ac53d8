"""The Engine: Fabric starts and places the ranks, and the torch or DeepSpeed backend's Engine trains the model.

Fabric's own ``setup`` makes the same wrappers as those Engines do, but knows nothing of micro-batches' weights, of
ranks that use different parameters, or of checkpoints that resume in another layout.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from distcore_lightning import internals, packages
from distcore_torch import Engine, TorchEngine

if TYPE_CHECKING:
    from lightning_fabric import Fabric

    from distcore_lightning.strategy import LightningStrategy


class FabricEngine(Engine):
    """An Engine on a launched Fabric. A model that is a LightningModule is attached to that Fabric."""

    strategy: LightningStrategy
    fabric: Fabric

    def build(self, model: nn.Module | Callable[[], nn.Module], make_optimizer: Callable[[Any], Any] | None) -> None:
        package = packages.choose(packages.FABRIC)
        keywords = self.strategy.fabric_kwargs(package=package)
        self.fabric = importlib.import_module(package).Fabric(**keywords)
        self.fabric.launch()
        self.strategy._join_on(self.strategy.device)  # on one device, Fabric makes no process group
        super().build(model, make_optimizer)
        internals.attach_to_fabric(self.model, self.fabric, package)


class TorchFabricEngine(FabricEngine, TorchEngine):
    """For one device, DDP, FSDP2 and tensor parallelism."""


@functools.cache
def deepspeed_engine_class() -> type[Engine]:
    """The class is made on first use, since distcore-deepspeed is optional."""
    from distcore_deepspeed import DeepSpeedEngine

    class DeepSpeedFabricEngine(FabricEngine, DeepSpeedEngine):
        """For the DeepSpeed presets."""

    return DeepSpeedFabricEngine
