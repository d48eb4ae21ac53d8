"""Shard what the script has left whole.

Lightning only builds the mesh. Nothing averages the gradient of a parameter that the script does not shard, and the
ranks would drift apart without an error.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

import distcore
from distcore_lightning.layouts.blocks import callable_modules, repeated_blocks
from distcore_torch.guards import shard_module

_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def is_on_axis(tensor: torch.Tensor, axis: str) -> bool:
    return isinstance(tensor, DTensor) and axis in (tensor.device_mesh.mesh_dim_names or ())


def units_of(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def shard_remaining_parameters(model: nn.Module, mesh: DeviceMesh) -> list[str]:
    """Shard each repeated block separately, so that only one block is gathered at a time, and then the rest.

    It returns the names of the parameters that the script, which never asked for shards, expects to be plain tensors.
    """
    data = mesh["data_parallel"]
    tensor = mesh["tensor_parallel"]
    if tensor.size() > 1 and not any(is_on_axis(parameter, "tensor_parallel") for parameter in model.parameters()):
        message = f"it is {tensor.size()}, but no layer is split over the mesh's 'tensor_parallel' axis"
        hint = "call parallelize_module() in configure_model(), or under Fabric in fabric_kwargs(parallelize_fn=...)"
        raise distcore.ConfigError.of("parallel.model_parallel", message, hint, code="nothing-split")
    units = units_of(model)
    sharded = {parameter for unit in units if isinstance(unit, nn.Module) for parameter in unit.parameters()}
    if (data.size() == 1 and tensor.size() > 1) or sharded.issuperset(model.parameters()):
        return []
    plain = [name for name, parameter in model.named_parameters() if not isinstance(parameter, DTensor)]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def can_shard(block: nn.Module) -> bool:
        return all(uses[parameter] == 1 and parameter not in sharded for parameter in block.parameters())

    blocks = repeated_blocks(model, can_shard, excluding=units)
    if not getattr(model, "automatic_optimization", True):
        _shard_for_manual_optimization(model, blocks or filter(can_shard, callable_modules(model.children())), data)
        return plain
    for block in blocks:
        shard_module(block, mesh=data)
    shard_module(model, mesh=data)
    for name in _STEP_METHODS:  # a step uses the parameters without going through forward()
        if hasattr(model, name):
            register_fsdp_forward_method(model, name)
    return plain


def _shard_for_manual_optimization(model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """The model itself cannot be a unit, since its ``training_step`` runs backward passes and updates inside it.

    Parameters outside the blocks therefore stay whole, and their gradients are averaged after each backward pass.
    """
    for block in blocks:
        if list(block.parameters()):
            shard_module(block, mesh=mesh, reshard_after_forward=True)
    for module in model.modules():
        split = [parameter for parameter in module.parameters(recurse=False) if isinstance(parameter, DTensor)]
        if not all(is_on_axis(parameter, "data_parallel") for parameter in split):
            shard_module(module, mesh=mesh, reshard_after_forward=True)
