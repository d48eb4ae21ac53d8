"""Notice the scripts whose gradients FSDP2 or tensor parallelism would get wrong without an error."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

import distcore
from distcore_lightning import internals
from distcore_lightning.strategies.gradients import local_part

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy

#: The checks that cost a collective for each layer run only in this many passes or steps.
FIRST_STEPS = 3
#: Tensor-parallel ranks repeat the same arithmetic, but a GPU's kernels need not be deterministic.
_RELATIVE_TOLERANCE = 1e-2


def is_tensor_parallel(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and "tensor_parallel" in (tensor.device_mesh.mesh_dim_names or ())


class UnitUsage:
    """Tracks which of FSDP2's units and parameters this rank uses.

    FSDP2 pairs the ranks' collectives by their order alone. Ranks must therefore run the same units, and within a
    unit every parameter must take part in the reduction, whether or not it has a gradient.
    """

    def __init__(self, strategy: LightningStrategy) -> None:
        self._strategy = strategy
        self._hooks: list[RemovableHandle] = []
        self._units_run: list[str] = []
        self._passes = 0
        self._unwatched: list[internals.FSDPParameter] = []
        #: FSDP2 computes with a gathered copy of each parameter, which it makes in the first forward pass.
        self._gathered: dict[torch.Tensor, torch.Tensor] = {}
        self._used: set[torch.Tensor] = set()

    def watch(self, model: nn.Module) -> None:
        if self._strategy.plan.parallel.data_parallel == 1:
            return
        for name, module in model.named_modules():
            if not isinstance(unit := module, FSDPModule):
                continue
            if name:  # every rank runs the model itself
                note = torch.compiler.disable(functools.partial(self._note_unit, name))
                self._hooks.append(module.register_forward_pre_hook(note, prepend=True))
            if hasattr(unit, "set_reduce_scatter_unused_params"):  # new in torch 2.13
                unit.set_reduce_scatter_unused_params(True, recurse=False)
                self._unwatched += internals.fsdp_parameters(unit)

    def _note_unit(self, name: str, unit: nn.Module, *_: object) -> None:
        if unit.training and torch.is_grad_enabled():
            self._units_run.append(name)
            if self._passes < FIRST_STEPS:  # ranks that run different numbers of units would hang before the backward
                self._require_same_units()

    def before_backward(self) -> None:
        if self._hooks:
            self._require_same_units()
        self._units_run.clear()
        self._passes += 1
        unwatched = self._unwatched
        self._unwatched = []
        for parameter in unwatched:
            if (gathered := parameter.gathered) is not None and gathered.requires_grad:
                self._gathered[parameter.sharded] = gathered
                self._hooks.append(gathered.register_post_accumulate_grad_hook(self._used.add))
            else:
                self._unwatched.append(parameter)

    def _require_same_units(self) -> None:
        checksum = zlib.crc32(repr(self._units_run).encode())
        extremes = torch.tensor([checksum, -checksum], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._strategy.host_group())
        if not extremes.sum():
            return
        orders = self._strategy.all_gather(self._units_run)
        names = next(step for step in itertools.zip_longest(*orders, fillvalue="nothing") if len(set(step)) > 1)
        rank = next(rank for rank, name in enumerate(names) if name != names[0])
        raise distcore.DistcoreError(
            f"rank 0 runs {names[0]} where rank {rank} runs {names[rank]}, and FSDP2 would mix their weights; call "
            "fully_shard() on a module that holds both and that every rank runs, or use the preset ddp"
        )

    def take_unused(self, parameters: list[nn.Parameter]) -> set[int]:
        """The indices of the parameters that have had no gradient on this rank since their last update."""
        copies = {index: self._gathered[each] for index, each in enumerate(parameters) if each in self._gathered}
        unused = {index for index, gathered in copies.items() if gathered not in self._used}
        self._used.difference_update(copies.values())
        return unused

    def refuse_gathered_copies(self, parameters: list[nn.Parameter]) -> None:
        if parameters and not set(self._gathered.values()).isdisjoint(parameters):
            raise distcore.DistcoreError(
                "the optimizer holds FSDP2's temporary copy of a parameter, which a forward pass without a backward "
                "pass left in the model; call model.reshard() before giving the model's parameters to an optimizer"
            )

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._unwatched = []
        self._gathered = {}
        self._used.clear()


def require_whole_gradients(
    parameters: list[nn.Parameter],
    mesh: DeviceMesh,
    strategy: distcore.Strategy,
    name_of: Callable[[torch.Tensor], str],
) -> None:
    """Refuse a parameter that is not split, if the tensor-parallel ranks disagree on its gradient."""
    group = mesh.get_group("tensor_parallel")
    differences = [(0.0, 0)]
    for index, parameter in enumerate(parameters):
        if parameter.grad is not None and not is_tensor_parallel(parameter):
            own = local_part(parameter.grad).to_dense().float()
            first = own.clone(memory_format=torch.contiguous_format)
            dist.broadcast(first, group=group, group_src=0)
            differences.append((float(((own - first).norm() / (own.norm() + first.norm())).nan_to_num()), index))
    difference, index = max(strategy.all_gather(max(differences)))
    if difference > _RELATIVE_TOLERANCE:
        raise distcore.DistcoreError(
            f"{name_of(parameters[index])} is not split, but the tensor-parallel ranks have different gradients for "
            "it, so they would drift apart; if it acts on split activations, as a per-head norm does, give its module "
            "the style SequenceParallel(), and otherwise give these ranks the same batches and random seed"
        )
