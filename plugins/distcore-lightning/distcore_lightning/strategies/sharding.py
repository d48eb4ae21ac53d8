"""Lightning's ModelParallelStrategy: FSDP2 over the data-parallel ranks, around the script's tensor parallel.

Lightning only builds the mesh. A parameter that the script does not shard has its gradient averaged by nobody, and
the ranks drift apart without an error, so whatever is left is sharded here.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import distcore
from distcore_lightning.strategies.loops import FabricLoop, TrainerLoop
from distcore_lightning.strategies.placement import Distributed

ParallelizeFunction = Callable[[Any, Any], Any]
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def _axes(tensor: Any) -> tuple[str, ...]:
    return tuple(tensor.device_mesh.mesh_dim_names or ()) if hasattr(tensor, "device_mesh") else ()


def shard_the_rest(model: Any, mesh: Any) -> None:
    """Shard each repeated block of ``model`` by itself, so that one at a time is whole, and then what remains."""
    from torch import nn
    from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

    data, tensor = mesh["data_parallel"], mesh["tensor_parallel"]
    if tensor.size() > 1 and not any("tensor_parallel" in _axes(each) for each in model.parameters()):
        message = f"it is {tensor.size()}, but no layer is split over the mesh's 'tensor_parallel' axis"
        hint = "call parallelize_module() in configure_model(), or under Fabric in fabric_kwargs(parallelize_fn=...)"
        raise distcore.ConfigError(distcore.Finding.error("nothing-split", "parallel.model_parallel", message, hint))
    owned = [each for each in model.modules() if isinstance(each, FSDPModule)]
    sharded = {parameter for module in owned for parameter in module.parameters()}
    if (data.size() == 1 and tensor.size() > 1) or sharded.issuperset(model.parameters()):
        return
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def shard_blocks(parent: Any) -> None:
        for child in parent.children():
            parameters = list(child.parameters())
            is_block = (
                isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            if is_block and parameters and all(uses[each] == 1 and each not in sharded for each in parameters):
                fully_shard(child, mesh=data)
            elif not isinstance(child, FSDPModule):
                shard_blocks(child)

    shard_blocks(model)
    fully_shard(model, mesh=data)
    for step in _STEPS:  # a step uses the parameters without going through forward()
        if hasattr(model, step):
            register_fsdp_forward_method(model, step)


def clip_by_norm(optimizer: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Any:
    """torch's ``clip_grad_norm_`` fails on gradients from different meshes, as split and unsplit layers have."""
    import torch

    by_mesh = defaultdict(list)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter)
    norms = [
        torch.nn.utils.get_total_norm([each.grad for each in parameters], norm_type, error_if_nonfinite)
        for parameters in by_mesh.values()
    ]
    total = torch.nn.utils.get_total_norm([each.full_tensor() if _axes(each) else each for each in norms], norm_type)
    for parameters in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


class Sharding(Distributed):
    def setup_environment(self) -> None:
        self.join_job()
        self.set_mesh_shape(self.world_size // self.plan.parallel.model_parallel, self.plan.parallel.model_parallel)
        super().setup_environment()


class TrainerSharding(TrainerLoop, Sharding):
    def setup(self, trainer: Any) -> None:
        model = self.lightning_module
        shard_the_rest(model, self.device_mesh)
        self.precision_plugin.clip_grad_by_norm = clip_by_norm
        # Lightning takes a module without this hook for one that nobody has sharded.
        model.configure_model = functools.partial(_nothing)
        try:
            super().setup(trainer)
        finally:
            del model.configure_model


def _nothing() -> None:
    pass


class Parallelize:
    """Fabric's ``parallelize_fn``: the script's own, if it has one, and then the rest."""

    def __init__(self, own: Callable[[Any, Any], Any] | None) -> None:
        self._own = own

    def __call__(self, model: Any, mesh: Any) -> Any:
        model = self._own(model, mesh) if self._own else model
        if model is not None:  # which Fabric explains
            shard_the_rest(model, mesh)
        return model


class FabricSharding(FabricLoop, Sharding):
    def setup_module_and_optimizers(self, module: Any, optimizers: list[Any], *others: Any) -> Any:
        """Sharding replaces the parameters, and an optimizer that kept the old ones would train nothing."""
        names = {parameter: name for name, parameter in module.named_parameters()}
        result = super().setup_module_and_optimizers(module, optimizers, *others)
        sharded = dict(result[0].named_parameters(remove_duplicate=False))
        for optimizer in optimizers:
            if optimizer.state or any(name not in sharded for name in names.values()):
                raise distcore.DistcoreError(
                    "this optimizer cannot be moved to the sharded parameters; make it after fabric.setup_module()"
                )
            for group in optimizer.param_groups:
                group["params"] = [sharded[names[each]] if each in names else each for each in group["params"]]
        return result

    def clip_norm(self, module: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        return clip_by_norm(optimizer, *arguments, **keywords)
