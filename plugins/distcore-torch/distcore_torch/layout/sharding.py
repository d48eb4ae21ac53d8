"""Apply tensor parallelism and FSDP2 to a model, keeping its names and its ties."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

import distcore
from distcore_torch import internals
from distcore_torch.dtensors import is_dtensor
from distcore_torch.guards import precision
from distcore_torch.guards.replacing import shard_module

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle

    from distcore_torch.layout.experts import Experts

#: With batch and instance normalisation, these layers need their weights in fp32 when their input or statistics are.
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class Slots:
    """Every place that holds each parameter, under the parameter's first name in the model.

    Sharding puts a new parameter in the places that it visits, which would undo the model's ties.
    """

    def __init__(self, model: nn.Module, stages: Iterable[nn.Module]) -> None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.places: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in names.values()}
        for module in dict.fromkeys(module for root in (model, *stages) for module in root.modules()):
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self.places[names[id(parameter)]].append((module, attribute))

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: getattr(*places[0]) for name, places in self.places.items()}

    def within(self, root: nn.Module) -> set[str]:
        modules = set(root.modules())
        return {name for name, places in self.places.items() if any(module in modules for module, _ in places)}

    def tie(self, root: nn.Module) -> None:
        """Restore the ties: put each parameter that ``root`` holds in all of its places."""
        modules = set(root.modules())
        for places in self.places.values():
            inside = [getattr(module, attribute) for module, attribute in places if module in modules]
            if inside:
                for module, attribute in places:
                    setattr(module, attribute, inside[0])


def split_tensors(
    model: nn.Module, plan: Mapping[str, str | ParallelStyle] | None, mesh: DeviceMesh, slots: Slots
) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

    if not plan:
        hint = 'pass, for example, tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}'
        raise distcore.ConfigError.of(
            "tensor_plan", f"parallel.model_parallel is {mesh.size()}, but no layer is split", hint
        )
    named = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    modules = dict(model.named_modules())
    own_modules = set(model.modules())
    for pattern, style in plan.items():
        if not isinstance(style, ParallelStyle) and str(style) not in named:
            raise distcore.ConfigError.of(
                "tensor_plan", f"{pattern} has the style {style!r}", "use colwise, rowwise or a ParallelStyle"
            )
        found = [module for name, module in modules.items() if _matches(name, pattern)]
        if not found:
            raise distcore.ConfigError.of(
                "tensor_plan", f"no submodule matches {pattern!r}", distcore.did_you_mean(pattern, modules)
            )
        for module in found:
            frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
            own = named[style]() if isinstance(style, str) else copy.copy(style)
            parallelize_module(module, mesh, own, src_data_rank=None)
            for name in frozen:
                module.get_parameter(name).requires_grad_(False)
    for name, places in slots.places.items():
        # A pipeline's layer may borrow a parameter from the model's own module, and follows that module.
        splits = {getattr(getattr(*place), "placements", None) for place in places if place[0] in own_modules}
        if len(places) > 1 and len(splits) > 1:
            hint = "split it along one dimension in each of its modules, or in none"
            raise distcore.ConfigError.of("tensor_plan", f"the tied parameter {name} is split in different ways", hint)
    slots.tie(model)


def _matches(name: str, pattern: str) -> bool:
    parts = name.split(".")
    wanted = internals.without_wrapper_names(pattern).split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def shard(
    root: nn.Module,
    units: Iterable[nn.Module],
    experts: Experts | None,
    slots: Slots,
    mesh: DeviceMesh,
    plan: distcore.Plan,
    casts: bool,
) -> None:
    """Apply FSDP2 to the experts and units inside ``root``, then to the rest. ``casts`` gathers in half precision."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

    for parameter in root.parameters():
        if not parameter.is_contiguous():  # as in channels_last, which FSDP2 cannot split
            parameter.data = parameter.data.contiguous()
    whole = {parameter for parameter in root.parameters() if not parameter.ndim}  # FSDP2 cannot split a scalar
    for module in root.modules():
        if casts and (isinstance(module, _NORMS) or hasattr(module, "track_running_stats")):
            whole.update(parameter for parameter in module.parameters(recurse=False) if not is_dtensor(parameter))
    settings: dict[str, Any] = {"mesh": _data_axes(mesh), "ignored_params": whole}
    if plan.parallel.offload == "cpu":
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    if casts:  # inputs such as timestamps and positions lose too much in half precision, so autocast decides for them
        settings["mp_policy"] = MixedPrecisionPolicy(
            param_dtype=precision.HALF_TYPES[plan.precision], reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    inside = set(root.modules())
    reshards = plan.parallel.zero_stage == 3
    ties = [{module for module, _ in places} & inside for places in slots.places.values() if len(places) > 1]
    split_experts = set()
    if experts is not None:
        split_experts = set(experts.modules)
        own_settings = settings.copy()
        own_settings.update(mesh=_data_axes(experts.mesh), shard_placement_fn=experts.shard_placement)
        for module in experts.modules:
            if module in inside:
                shard_module(module, reshard_after_forward=reshards, **own_settings)
    for unit in units:
        own = set(unit.modules())
        if unit in inside - split_experts and not any(holders & own and holders - own for holders in ties):
            shard_module(unit, reshard_after_forward=reshards, **settings)
    shard_module(root, reshard_after_forward=None if reshards else False, **settings)
    slots.tie(root)


def _data_axes(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
