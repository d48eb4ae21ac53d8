"""Clip the gradients and step the optimizers, unless they are not finite. A fused optimizer needs no host sync."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import distcore
from distcore_torch.checkpoint.groups import settings
from distcore_torch.dtensors import local
from distcore_torch.engine.readback import Readback
from distcore_torch.engine.zero1 import Owners
from distcore_torch.guards import gradients, precision
from distcore_torch.optimizers import stepping
from distcore_torch.optimizers.trial import require_same_update

if TYPE_CHECKING:
    from distcore_torch.layout.placement import Placement


class PendingNorm:
    """A gradient norm that is being copied from the device. If it is not finite, the optimizers skipped the update."""

    def __init__(self, norm: torch.Tensor) -> None:
        self.on_device = norm
        self._readback = Readback(norm.reshape(1))
        self._undo: Callable[[], None] | None = None

    def step_schedulers(self, schedulers: Sequence[LRScheduler], step: Callable[[], None]) -> None:
        """Call ``step``, and record how to undo it in case the update was skipped."""
        groups = [group for scheduler in schedulers for group in scheduler.optimizer.param_groups]
        states = [scheduler.state_dict() for scheduler in schedulers]
        before = [settings(group) for group in groups]
        step()
        after = [settings(group) for group in groups]

        def undo() -> None:
            for scheduler, state in zip(schedulers, states, strict=True):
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
    """Steps the optimizers, in each of which it leaves only the parameters that this rank updates.

    Args:
        placement: The model, as it is laid out.
        reshard: Drops any gathered copies of the parameters, which an edit of the shards would leave out of date.
        has_values: Whether tensors have values, without which no optimizer can be tried.
    """

    def __init__(self, placement: Placement, reshard: Callable[[], None], has_values: bool) -> None:
        self._placement = placement
        self._strategy = placement.strategy
        self._reshard = reshard
        self._tries_optimizers = has_values
        self._sums_on_host = has_values and self._strategy.computes_on_gloo
        parallel = self._strategy.plan.parallel
        self._has_dtensors = placement.is_fsdp or parallel.model_parallel > 1 or parallel.expert_parallel > 1
        self._owners = Owners(placement.shard_group_of) if parallel.zero_stage == 1 else None
        #: The parameters that each optimizer was given, including those that were taken out for other ranks.
        self._given: dict[Optimizer, set[nn.Parameter]] = {}
        #: For each of those in this stage, the number of ranks that hold the same part.
        self._copies: dict[nn.Parameter, int] = {}
        self._outline: list[tuple[Optimizer, list[int]]] = []

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Register any optimizer that is new, and any parameter that is new in one, as after ``add_param_group``."""
        if _outline(optimizers) == self._outline:
            return
        placement = self._placement
        for optimizer in optimizers:
            if not set(placement.parameters).issuperset(stepping.parameters_of(optimizer)):
                message = f"its {type(optimizer).__name__} holds a parameter that the prepared model lacks"
                hint = "take them from make_optimizer's argument or engine.model, and put any others in the model"
                raise distcore.ConfigError.of("make_optimizer", message, hint)
            if optimizer not in self._given:
                self._adopt(optimizer)
        # Under ZeRO-1, the parameters that other ranks own were taken out earlier.
        earlier = self._given if self._owners else {}
        self._given = {
            optimizer: earlier.get(optimizer, set()).union(stepping.parameters_of(optimizer))
            for optimizer in optimizers
        }
        self._copies = self._count_copies(set().union(*self._given.values()))
        own = set(self._copies)
        if self._owners:
            self._owners.assign(self._copies)
            own = set(filter(self._owners.is_own, own))
        for optimizer in optimizers:
            _keep_only(optimizer, own)
        self._outline = _outline(optimizers)

    def _count_copies(self, given: Collection[nn.Parameter]) -> dict[nn.Parameter, int]:
        placement = self._placement
        plan = self._strategy.plan
        ranks = plan.world_size // plan.parallel.pipeline_stage if placement.is_split else 1
        copies = {}
        for index in placement.held:
            parameter = placement.parameters[index]
            if parameter in given:
                copies[parameter] = ranks // gradients.shard_count(parameter) * placement.stage_counts[index]
        return copies

    def _adopt(self, optimizer: Optimizer) -> None:
        plan = self._strategy.plan
        names = self._placement.name_of
        has_owners = self._owners is not None and self._placement.mesh["shard"].size() > 1
        if self._tries_optimizers and self._has_dtensors:
            require_same_update(optimizer, self._strategy, "rows", names)
        if self._tries_optimizers and (has_owners or plan.parallel.pipeline_stage > 1):
            require_same_update(optimizer, self._strategy, "parameters", names)
        for name in ("train", "eval"):
            method = getattr(optimizer, name, None)
            if callable(method):
                setattr(optimizer, name, functools.partial(self._switch_mode, optimizer, method))

    def _switch_mode(self, optimizer: Optimizer, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Call ``train`` or ``eval``, by which a schedule-free optimizer swaps in other weights."""
        self._reshard()
        result = method(*args, **kwargs)
        if self._owners:
            given = self._given.get(optimizer, set())
            self._owners.broadcast([parameter for parameter in self._copies if parameter in given])
        return result

    def updates(self, parameter: nn.Parameter) -> bool:
        """Whether an optimizer of any rank has this parameter of this rank's stage."""
        return parameter in self._copies

    def widen_thawed(self) -> None:
        """A frozen matrix was left in half precision, in which most of its updates would be rounded away."""
        for parameter in self._copies:
            if parameter.requires_grad and precision.is_half(parameter):
                precision.widen_thawed(parameter, self._placement.name_of[parameter])

    def apply(self, scale: float, schedulers: Sequence[object]) -> float | PendingNorm:
        """Multiply the gradients by ``scale``, clip and apply them, and return their norm before clipping."""
        limit = self._strategy.plan.gradient_clipping
        updated = []
        by_copies = defaultdict(list)
        for parameter, copies in self._copies.items():
            if parameter.grad is not None:
                updated.append(parameter)
                by_copies[copies].append(local(parameter.grad))
        tensors = [gradient for same in by_copies.values() for gradient in same]
        norm = self._norm(by_copies)
        result: float | PendingNorm
        if self._skips_on_device(schedulers):
            norm = norm * scale
            result = PendingNorm(norm)
            _multiply(tensors, (limit / (norm + 1e-6)).clamp(max=1.0) * scale if limit else scale)
            self._step_unless((~norm.isfinite()).float())
        else:
            result = Readback(norm.reshape(1)).wait()[0] * scale
            if math.isfinite(result):
                _multiply(tensors, min(limit / (result + 1e-6), 1.0) * scale if limit else scale)
                for optimizer in self._given:
                    stepping.step(optimizer, self._has_dtensors)
        if self._owners:
            self._owners.broadcast(updated)
        return result

    def _norm(self, by_copies: dict[int, list[torch.Tensor]]) -> torch.Tensor:
        device = self._strategy.device
        is_split = self._placement.is_split and self._strategy.plan.world_size > 1
        if not is_split and len(by_copies) == 1:
            (tensors,) = by_copies.values()
            return _norm_of(tensors).to(device)
        square = torch.zeros((), dtype=torch.float64, device=device)
        for copies, tensors in by_copies.items():
            square += _norm_of(tensors).to(device, torch.float64).square() / copies
        if is_split and self._sums_on_host:
            self._strategy.exchange().reduce_in_place(square, "sum")
        elif is_split:
            dist.all_reduce(square)
        return square.sqrt()

    def _skips_on_device(self, schedulers: Sequence[object]) -> bool:
        plan = self._strategy.plan
        if plan.precision == "fp16" or plan.parallel.offload == "cpu":  # the host needs the norm at once
            return False
        if not all(map(self._can_skip, self._given)):
            return False
        if not all(isinstance(scheduler, LRScheduler) for scheduler in schedulers):  # a step could not be undone
            return False
        # Nor could a rate that a scheduler changes in place be restored.
        rates = (group["lr"] for optimizer in self._given for group in optimizer.param_groups)
        return not (schedulers and any(map(torch.is_tensor, rates)))

    def _can_skip(self, optimizer: Optimizer) -> bool:
        """Whether its kernel takes a flag on the device that makes it leave everything as it is."""
        groups = optimizer.param_groups
        if not all(group.get("fused") for group in groups):
            return False
        if type(optimizer) is not torch.optim.SGD:
            return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if self._has_dtensors:  # it is not fused there
            return False
        if not any(group["momentum"] for group in groups):
            return True
        # If it skips a parameter's first step, that momentum stays uninitialised.
        parameters = stepping.parameters_of(optimizer)
        return all(parameter.grad is None or parameter in optimizer.state for parameter in parameters)

    def _step_unless(self, is_skipped: torch.Tensor) -> None:
        for optimizer in self._given:
            vars(optimizer)["found_inf"] = is_skipped  # as torch's GradScaler passes it
            try:
                stepping.step(optimizer, self._has_dtensors)
            finally:
                del vars(optimizer)["found_inf"]


def _norm_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """What ``get_total_norm`` returns, in fewer calls where the tensors are on one device."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    if len({tensor.device for tensor in dense}) > 1:
        return nn.utils.get_total_norm(dense)
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
    return norm


def _multiply(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    if tensors and isinstance(factor, torch.Tensor):
        torch._foreach_mul_(tensors, factor.to(tensors[0].dtype))
    elif tensors and factor != 1:
        torch._foreach_mul_(tensors, factor)


def _outline(optimizers: Sequence[Optimizer]) -> list[tuple[Optimizer, list[int]]]:
    """Each optimizer with the sizes of its groups, which show cheaply whether the script has added a parameter."""
    return [(optimizer, [len(group["params"]) for group in optimizer.param_groups]) for optimizer in optimizers]


def _keep_only(optimizer: Optimizer, kept: Collection[nn.Parameter]) -> None:
    """Remove the other parameters and their state. Empty groups stay, since a scheduler counts them."""
    for group in optimizer.param_groups:
        if "param_names" in group:
            named = zip(group["param_names"], group["params"], strict=True)
            group["param_names"] = [name for name, parameter in named if parameter in kept]
        group["params"] = [parameter for parameter in group["params"] if parameter in kept]
    for parameter in list(optimizer.state):
        if isinstance(parameter, torch.Tensor) and parameter not in kept:  # some keep counters there under a name
            del optimizer.state[parameter]
