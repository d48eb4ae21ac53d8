"""Step an optimizer, and refuse optimizers and schedulers that no step could drive."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

import distcore


def is_optimizer(value: object) -> bool:
    """A wrapper of an optimizer need not be of its class."""
    return hasattr(value, "param_groups") and hasattr(value, "step")


def parameters_of(optimizer: Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step(optimizer: Optimizer, has_dtensors: bool) -> None:
    if not has_dtensors:
        optimizer.step()
        return
    from torch.distributed.tensor.experimental import implicit_replication

    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            group["fused"] = None  # torch has no fused SGD for DTensors, and its default gives the same update
    with implicit_replication():  # a foreach optimizer mixes DTensors and plain tensors in one list
        optimizer.step()


def require_steppable(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
    """Refuse an optimizer that needs a closure, and a scheduler of an optimizer that would never be stepped."""
    for optimizer in optimizers:
        needed = _required_arguments(optimizer)
        if needed:
            message = (
                f"{type(optimizer).__name__}.step() needs {needed[0]}, and the Engine calls it with no argument, "
                "after one pass over the batch"
            )
            hint = "use an optimizer that needs only the gradient, or write the loop on strategy.native"
            raise distcore.ConfigError.of("make_optimizer", message, hint)
    stepped = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    groups = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
    for scheduler in schedulers:
        scheduled = getattr(scheduler, "optimizer", None)
        if scheduled is None or not is_optimizer(scheduled):
            continue
        shares_groups = any(id(group) in groups for group in scheduled.param_groups)
        if not shares_groups and not stepped.issuperset(parameters_of(scheduled)):
            message = f"it returned {type(scheduler).__name__}, but not the {type(scheduled).__name__} that it drives"
            raise distcore.ConfigError.of("make_optimizer", message, "return every optimizer with the schedulers")


def _required_arguments(optimizer: Optimizer) -> list[str]:
    method = getattr(type(optimizer), "step", None)  # a scheduler puts a wrapper on the optimizer itself
    if method is None:
        return []
    _, *arguments = inspect.signature(method).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        argument.name for argument in arguments if argument.default is argument.empty and argument.kind not in variadic
    ]
