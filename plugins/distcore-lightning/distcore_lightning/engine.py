"""The Engine: Fabric starts and places the ranks, and the torch or DeepSpeed backend's Engine trains the model.

Fabric's own ``setup`` makes the same wrappers as those Engines do, but knows nothing of micro-batches' weights, of
ranks that use different parameters, or of checkpoints that resume in another layout.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import distcore
from distcore_lightning import packages
from distcore_lightning.build import build_strategy, keywords_for
from distcore_lightning.internals.strategies import attach_to_fabric
from distcore_lightning.job import LightningJob
from distcore_torch import Backend, TorchBackend

if TYPE_CHECKING:
    from lightning_fabric import Fabric


class FabricBackend(Backend):
    """A Backend on a launched Fabric. A model that is a LightningModule is attached to that Fabric."""

    strategy: LightningJob
    fabric: Fabric

    def build(self, model: nn.Module | Callable[[], nn.Module], make_optimizer: Callable[[Any], Any] | None) -> None:
        package = packages.choose(packages.FABRIC)
        keywords = keywords_for(build_strategy(self.strategy, package))
        self.fabric = importlib.import_module(package).Fabric(**keywords)
        self.fabric.launch()
        self.strategy.join_on(self.strategy.device)  # on one device, Fabric makes no process group
        super().build(model, make_optimizer)
        attach_to_fabric(self.model, self.fabric, package)


class FabricEngine(distcore.Engine[nn.Module, torch.optim.Optimizer, torch.Tensor]):
    """An Engine that also shows its Fabric."""

    def __init__(
        self,
        backend: FabricBackend,
        model: nn.Module | Callable[[], nn.Module],
        make_optimizer: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(backend, model, make_optimizer)
        #: The launched Fabric.
        self.fabric = backend.fabric


class TorchFabricBackend(FabricBackend, TorchBackend):
    """For one device, DDP, FSDP2 and tensor parallelism."""


@functools.cache
def deepspeed_backend_class() -> type[Backend]:
    """The class is made on first use, since distcore-deepspeed is optional."""
    from distcore_deepspeed import DeepSpeedBackend

    class DeepSpeedFabricBackend(FabricBackend, DeepSpeedBackend):
        """For the DeepSpeed presets."""

    return DeepSpeedFabricBackend
