"""Sharding or splitting a model replaces its parameters and classes. Let a script not notice, or refuse it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

import distcore
from distcore_torch import internals
from distcore_torch.internals import GradientHooks


@contextmanager
def replacing_parameters(by_name: Callable[[], Mapping[str, nn.Parameter]]) -> Iterator[None]:
    """After this block, each parameter has the attributes and the gradient hooks of the one that it has replaced.

    A replaced one raises if a gradient reaches it. None is held meanwhile, so each is freed as soon as it is sharded.
    ``by_name`` gives a tied parameter once.
    """
    belongings = {name: _take_belongings(name, parameter) for name, parameter in by_name().items()}
    yield
    replacements = by_name()
    for name, (attributes, hooks) in belongings.items():
        parameter = replacements[name]
        vars(parameter).update(attributes | vars(parameter))
        internals.set_gradient_hooks(parameter, hooks)


def shard_module(module: nn.Module, **settings: Any) -> None:
    """``fully_shard``, but the module's class keeps its name, by which scripts choose weight decay and much else."""
    from torch.distributed.fsdp import fully_shard

    name = type(module).__name__
    fully_shard(module, **settings)
    type(module).__name__ = name


def _take_belongings(name: str, parameter: nn.Parameter) -> tuple[dict[str, Any], GradientHooks]:
    hooks = internals.gradient_hooks_of(parameter)
    if parameter.requires_grad:
        internals.set_gradient_hooks(parameter, hooks._replace(before=OrderedDict({0: partial(_refuse, name)})))
    # Those of a subclass, such as a DTensor, describe its storage and are no attributes of the script's.
    attributes = dict(vars(parameter)) if type(parameter) is nn.Parameter else {}
    return attributes, hooks


def _refuse(name: str, _: torch.Tensor) -> NoReturn:
    raise distcore.DistcoreError(
        f"the loss uses {name} through a reference from before the model was sharded, which would never be trained; "
        "look it up on its module each time, or keep it in an nn.ParameterList in place of a list"
    )


def pass_through_hooks(sharded: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Run a sharded parameter's hooks on the gradient of its gathered copy, which FSDP2 does not."""
    dtype = gradient.dtype
    hooks = internals.gradient_hooks_of(sharded).before or {}
    for hook in list(hooks.values()):
        changed = hook(gradient)
        if changed is not None:
            gradient = changed.to(dtype)
    return gradient
