"""Clip the gradients and step the optimizer, unless they are not finite. A fused optimizer needs no host sync."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

import distcore
from distcore_torch.checkpoint.groups import settings
from distcore_torch.dtensors import local
from distcore_torch.engine.readback import Readback
from distcore_torch.engine.zero1 import Owners
from distcore_torch.guards import gradients, precision

if TYPE_CHECKING:
    from distcore_torch.layout.placement import Placement


class PendingNorm:
    """A gradient norm that is being copied from the device. If it is not finite, the optimizer skipped the update."""

    def __init__(self, norm: torch.Tensor) -> None:
        self._readback = Readback(norm.reshape(1))
        self._undo: Callable[[], None] | None = None

    def step_scheduler(self, scheduler: LRScheduler, step: Callable[[], None]) -> None:
        """Call ``step``, and record how to undo it in case the update was skipped."""
        groups = list(scheduler.optimizer.param_groups)
        state = scheduler.state_dict()
        before = [settings(group) for group in groups]
        step()
        after = [settings(group) for group in groups]

        def undo() -> None:
            scheduler.load_state_dict(state)
            for group, old, new in zip(groups, before, after, strict=True):
                group.update({key: old[key] for key in old if group[key] is new[key]})  # the script's own changes stay

        self._undo = undo

    def __float__(self) -> float:
        (norm,) = self._readback.wait()
        undo = self._undo
        self._undo = None
        if undo and not math.isfinite(norm):
            undo()
        return norm


class Updater:
    """Follows what the script does to the optimizer, and leaves in it only the parameters that this rank updates."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._strategy = placement.strategy
        self._has_dtensors = placement.is_fsdp or self._strategy.plan.parallel.model_parallel > 1
        is_zero1 = self._strategy.plan.parallel.zero_stage == 1
        self._owners = Owners(placement.mesh.get_group("shard")) if is_zero1 else None
        #: For each parameter of this stage that the optimizer was given, the number of ranks that hold the same part.
        self._copies: dict[nn.Parameter, int] = {}
        self._optimizer: torch.optim.Optimizer | None = None
        self._group_sizes: list[int] = []

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Register any parameters that are new in the optimizer, as after ``add_param_group``."""
        if optimizer is self._optimizer and _group_sizes(optimizer) == self._group_sizes:
            return
        placement = self._placement
        plan = self._strategy.plan
        given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if given - set(placement.parameters):
            hint = "take the parameters from make_optimizer's argument or engine.model, and put any others in the model"
            raise distcore.ConfigError.of(
                "make_optimizer", "the optimizer holds a parameter that the prepared model lacks", hint
            )
        if optimizer is self._optimizer and self._owners:
            given |= self._copies.keys()  # the parameters that other ranks own were removed from it earlier
        ranks = plan.world_size // plan.parallel.pipeline_stage if placement.is_split else 1
        self._copies = {
            parameter: ranks // gradients.shard_count(parameter) * placement.stage_counts[index]
            for index in placement.held
            if (parameter := placement.parameters[index]) in given
        }
        if self._owners:
            self._owners.assign(self._copies)
        _keep_only(optimizer, filter(self._owners.is_own, self._copies) if self._owners else self._copies)
        self._optimizer = optimizer
        self._group_sizes = _group_sizes(optimizer)

    def widen_thawed(self) -> None:
        """A frozen matrix was left in half precision, in which most of its updates would be rounded away."""
        for parameter in self._copies:
            if parameter.requires_grad and precision.is_half(parameter):
                precision.widen_thawed(parameter, self._placement.name_of[parameter])

    def apply(self, scale: float, scheduler: object) -> float | PendingNorm:
        """Multiply the gradients by ``scale``, clip and apply them, and return their norm before clipping."""
        optimizer = self._optimizer
        limit = self._strategy.plan.gradient_clipping
        assert optimizer is not None
        for group in optimizer.param_groups if self._has_dtensors and isinstance(optimizer, torch.optim.SGD) else ():
            group["fused"] = None  # torch has no fused SGD for DTensors, and its default gives the same update
        updated = []
        by_copies = defaultdict(list)
        for parameter, copies in self._copies.items():
            if parameter.grad is not None:
                updated.append(parameter)
                by_copies[copies].append(local(parameter.grad))
        tensors = [gradient for same in by_copies.values() for gradient in same]
        norm = self._norm(by_copies) * scale
        result: float | PendingNorm
        if self._skips_on_device(optimizer, updated, scheduler):
            result = PendingNorm(norm)
            _multiply(tensors, (limit / (norm + 1e-6)).clamp(max=1.0) * scale if limit else scale)
            vars(optimizer)["found_inf"] = (~norm.isfinite()).float()  # as torch's GradScaler passes it
            try:
                self._step(optimizer)
            finally:
                del vars(optimizer)["found_inf"]
        else:
            (result,) = Readback(norm.reshape(1)).wait()
            if math.isfinite(result):
                _multiply(tensors, min(limit / (result + 1e-6), 1.0) * scale if limit else scale)
                self._step(optimizer)
        if self._owners:
            self._owners.broadcast(updated)
        return result

    def _norm(self, by_copies: dict[int, list[torch.Tensor]]) -> torch.Tensor:
        device = self._strategy.device
        square = torch.zeros((), dtype=torch.float64, device=device)
        for copies, tensors in by_copies.items():
            dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
            square += nn.utils.get_total_norm(dense).to(device, torch.float64).square() / copies
        if self._placement.is_split and self._strategy.plan.world_size > 1:
            dist.all_reduce(square)
        return square.sqrt()

    def _skips_on_device(
        self, optimizer: torch.optim.Optimizer, updated: list[nn.Parameter], scheduler: object
    ) -> bool:
        plan = self._strategy.plan
        groups = optimizer.param_groups
        if plan.precision == "fp16" or plan.parallel.offload == "cpu":  # the host needs the norm at once
            return False
        if not all(group.get("fused") for group in groups):
            return False
        if scheduler is not None and not isinstance(scheduler, LRScheduler):  # its step could not be undone
            return False
        if scheduler is not None and any(torch.is_tensor(group["lr"]) for group in groups):
            return False  # a rate that the scheduler changes in place could not be restored
        if type(optimizer) is torch.optim.SGD:  # if it skips its first step, its momentum stays uninitialised
            own = filter(self._owners.is_own, updated) if self._owners else updated
            return not any(group["momentum"] for group in groups) or all(each in optimizer.state for each in own)
        return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        context: AbstractContextManager[object] = nullcontext()
        if self._has_dtensors:
            from torch.distributed.tensor.experimental import implicit_replication

            context = implicit_replication()  # a foreach optimizer mixes DTensors and plain tensors in one list
        with context:
            optimizer.step()


def _multiply(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    if tensors and isinstance(factor, torch.Tensor):
        torch._foreach_mul_(tensors, factor.to(tensors[0].dtype))
    elif tensors and factor != 1:
        torch._foreach_mul_(tensors, factor)


def _group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _keep_only(optimizer: torch.optim.Optimizer, parameters: Iterable[nn.Parameter]) -> None:
    """The groups all stay, even if empty, since a scheduler counts them."""
    kept = set(parameters)
    for group in optimizer.param_groups:
        if "param_names" in group:
            named = zip(group["param_names"], group["params"], strict=True)
            group["param_names"] = [name for name, parameter in named if parameter in kept]
        group["params"] = [parameter for parameter in group["params"] if parameter in kept]
    for parameter in [each for each in optimizer.state if each not in kept]:
        del optimizer.state[parameter]
