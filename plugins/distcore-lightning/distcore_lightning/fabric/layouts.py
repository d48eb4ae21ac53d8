"""Fabric's strategies for one device, DDP and FSDP2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

import distcore
from distcore_lightning.fabric.loop import FabricLoop
from distcore_lightning.internals import overrides
from distcore_lightning.internals.strategies import is_in_backward_pass
from distcore_lightning.layouts.ddp import Replicas
from distcore_lightning.layouts.devices import OneDevice
from distcore_lightning.layouts.fsdp import Sharding

ParallelizeFunction = Callable[[Any, DeviceMesh], nn.Module]


class FabricAlone(FabricLoop, OneDevice):
    """One device, with no process group."""


class FabricReplicas(Replicas, FabricLoop):
    @overrides
    def setup_module(self, module: nn.Module) -> nn.Module:
        wrapper = super().setup_module(module)
        self.watch(wrapper)
        return wrapper


class FabricSharding(Sharding, FabricLoop):
    """In a loop of the script's own, forward code lasts from a call of the model to the backward pass."""

    def __init__(self, parallelize_fn: ParallelizeFunction | None, **keywords: Any) -> None:
        super().__init__(parallelize_fn=self._parallelize, **keywords)
        self._script_parallelize_fn = parallelize_fn
        #: The optimizer that stepped last. In a GAN's loop, it tells which forward code comes next.
        self._last_stepped: int | None = None

    def _parallelize(self, model: nn.Module, mesh: DeviceMesh) -> nn.Module:
        if self._script_parallelize_fn is not None:
            model = self._script_parallelize_fn(model, mesh)
        if isinstance(model, nn.Module):  # otherwise Fabric explains the mistake
            self.shard(model)
        return model

    @overrides
    def setup_module(self, module: nn.Module) -> nn.Module:
        self.end_forward()
        sharded = super().setup_module(module)
        self.watch(sharded)
        sharded.register_forward_pre_hook(torch.compiler.disable(self._before_model), prepend=True)
        return sharded

    def _before_model(self, model: nn.Module, _: object) -> None:
        if torch.is_grad_enabled() and model.training and not is_in_backward_pass():
            self.begin_forward(self._last_stepped)

    def run_forward(self, compute_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        with self.running_forward(self._last_stepped):
            return compute_loss()

    @overrides
    def optimizer_step(self, optimizer: Optimizer, **keywords: Any) -> object:
        result = super().optimizer_step(optimizer, **keywords)
        self._last_stepped = id(optimizer)
        return result

    @overrides
    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], *others: Any
    ) -> tuple[Any, ...]:
        """Sharding replaces the parameters, and an optimizer that kept the old ones would train nothing."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        result: tuple[Any, ...] = super().setup_module_and_optimizers(module, optimizers, *others)
        sharded = dict(result[0].named_parameters(remove_duplicate=False))
        for optimizer in optimizers:
            if optimizer.state or any(name not in sharded for name in names.values()):
                raise distcore.DistcoreError(
                    "this optimizer cannot be moved to the sharded parameters; make it after fabric.setup_module()"
                )
            for group in optimizer.param_groups:
                group["params"] = [sharded[names[old]] if old in names else old for old in group["params"]]
        return result

    @overrides
    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        self.reshard()
        super().save_checkpoint(*arguments, **keywords)

    def group_members(self, optimizer: Optimizer) -> list[list[str]]:
        self.reshard()
        return super().group_members(optimizer)
