"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to the ranks of those they chose."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import nn

import distcore
from distcore_torch.dtensors import local
from distcore_torch.guards import gradients
from distcore_torch.huggingface import parallel_internals
from distcore_torch.huggingface.models import planned_styles, refuse
from distcore_torch.strategy.mesh import Mesh

if TYPE_CHECKING:
    from torch.distributed.tensor import Shard

_EXPERTS_STYLE = "ep_dispatch_experts"
_WEIGHT_STYLE = "grouped_gemm"


class Experts:
    """The modules that the model's ``ep_plan`` names, split over the expert ranks.

    Args:
        model: A model that has such a plan, or that holds one which does.
        plan: The job's plan.
        mesh: The mesh of the other parameters.
    """

    def __init__(self, model: nn.Module, plan: distcore.Plan, mesh: Mesh) -> None:
        ranks = plan.parallel.expert_parallel
        parallel_internals.require_expert_parallelism()
        owner = next((module for module in model.modules() if planned_styles(module, "ep_plan")), None)
        if owner is None:
            _refuse(model, "has no ep_plan that names its experts")
        styles = planned_styles(owner, "ep_plan")
        _check(owner, styles, ranks)
        #: The ranks again, with the axis ``expert``. Here, ``data`` is the ranks that hold the same experts.
        self.mesh = Mesh.shared(mesh.device_type, plan, _layout(plan.layout, ranks))
        parallel_internals.split_experts(owner, styles, self.mesh["expert"], mesh["model"])
        self.modules = [owner.get_submodule(name) for name, style in styles.items() if style == _EXPERTS_STYLE]
        for module in self.modules:
            module.forward = torch.compiler.disable(module.forward)  # its shapes change at every call
            if plan.parallel.model_parallel > 1:  # it then returns a view, an edit of which would lose FSDP2's hook
                module.register_forward_hook(lambda _, __, output: output.clone())
        self._batches_per_copy = mesh["data"].size() / self.mesh["data"].size()

    def parameters(self) -> set[nn.Parameter]:
        return {parameter for module in self.modules for parameter in module.parameters()}

    def shard_placement(self, parameter: nn.Parameter) -> Shard:
        """How FSDP2 is to shard a rank's experts. With too few to go round, it cuts each one's matrix."""
        from torch.distributed.tensor import Shard

        ranks = self.mesh["shard"].size()
        sizes = local(parameter).shape
        return Shard(next((dim for dim, size in enumerate(sizes) if size % ranks == 0), 0))

    def finish_averaging(self, parameters: Sequence[nn.Parameter], is_fsdp: bool, device: torch.device) -> None:
        """Average gradients over all batches. An expert's is a sum over the batches that have sent it tokens."""
        if not is_fsdp:
            group = self.mesh.get_group("data")
            gradients.all_reduce(parameters, group, device, group.size())
        for parameter in parameters:
            gradients.dense_gradient(parameter).div_(self._batches_per_copy)


def _layout(layout: distcore.Layout, ranks: int) -> distcore.Layout:
    """Expert ranks are neighbours. Experts are sharded over as few more ranks as span a group of the other shards."""
    stages = layout.size("pipeline")
    span = math.lcm(layout.world_size // stages // layout.size("replicate"), ranks)
    shape = (stages, layout.world_size // stages // span, span // ranks, ranks)
    return distcore.Layout(axes=("pipeline", "replicate", "shard", "expert"), shape=shape)


def _check(owner: nn.Module, styles: Mapping[str, str], ranks: int) -> None:
    for name, style in styles.items():
        if style not in (_EXPERTS_STYLE, _WEIGHT_STYLE):
            _refuse(owner, f"has an ep_plan that gives {name} the style {style!r}, which distcore cannot apply")
        if style != _EXPERTS_STYLE:
            continue
        module = owner.get_submodule(name)
        if hasattr(module, "base_layer"):
            hint = "name only Linear layers, such as attention's, in the adapter's target_modules"
            refuse("parallel.expert_parallel", f"{name} has an adapter, which cannot be split with the experts", hint)
        for weight_name, weight in module.named_parameters(name):
            if styles.get(weight_name) != _WEIGHT_STYLE:
                _refuse(owner, f"has an ep_plan that does not cover {weight_name}")
            if len(weight) % ranks:
                message = f"{ranks} ranks cannot share the {len(weight)} experts of {name} evenly"
                refuse("parallel.expert_parallel", message, f"use a divisor of {len(weight)}")


def _refuse(model: nn.Module, problem: str) -> NoReturn:
    hint = "remove it, and shard the model with parallel.zero_stage: 3"
    refuse("parallel.expert_parallel", f"{type(model).__name__} {problem}", hint)
