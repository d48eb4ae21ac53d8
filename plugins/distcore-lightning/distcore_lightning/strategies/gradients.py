"""Clip gradients, and average the ones that DDP and FSDP2 do not know about."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import distcore

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy


def parameters_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    return [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of a DTensor, or all of any other tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def clip_by_norm(
    parameters: list[nn.Parameter], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Like torch's ``clip_grad_norm_``, which fails when split and unsplit layers put gradients on different meshes."""
    by_mesh = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append((parameter, parameter.grad))
    norms = [
        torch.nn.utils.get_total_norm([gradient for _, gradient in pairs], norm_type, error_if_nonfinite)
        for pairs in by_mesh.values()
    ]
    whole_norms = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
    total: torch.Tensor = torch.nn.utils.get_total_norm(whole_norms, norm_type)
    for pairs in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_([parameter for parameter, _ in pairs], max_norm, total)
    return total


def average_gradients(parameters: list[nn.Parameter], strategy: distcore.Strategy) -> None:
    """Average over all ranks. A parameter that no rank has used is left without a gradient."""
    used = strategy.all_gather({index for index, parameter in enumerate(parameters) if parameter.grad is not None})
    requests = []
    for index in sorted(set.union(*used)):
        gradient = parameters[index].grad
        gradient = torch.zeros_like(parameters[index]) if gradient is None else gradient.to_dense()
        parameters[index].grad = gradient.div_(len(used))
        requests.append(dist.all_reduce(gradient, async_op=True))
    for request in requests:
        request.wait()


def drop_unused_gradients(parameters: list[nn.Parameter], unused: set[int], strategy: LightningStrategy) -> None:
    """Remove the zero gradients of the parameters whose indices are in ``unused`` on every rank.

    Momentum and weight decay move a parameter whose gradient is zero, but not a parameter without a gradient.
    """
    is_unused = torch.tensor([index in unused for index in range(len(parameters))], dtype=torch.uint8, device="cpu")
    request = dist.all_reduce(is_unused, dist.ReduceOp.MIN, strategy.host_group(), async_op=True)
    if unused:  # any other rank knows the answer already
        request.wait()
        for parameter in itertools.compress(parameters, is_unused.tolist()):
            parameter.grad = None


def copy_from_main_rank(tensor: torch.Tensor, device: torch.device) -> None:
    values = tensor.detach().to(device).contiguous()
    dist.broadcast(values.view(-1).view(torch.uint8), 0)  # as bytes, since gloo does not support every dtype
    tensor.data.copy_(values)


class LateParameters:
    """The optimizers' parameters that were thawed or added after the model was wrapped, or that are in no model."""

    def __init__(self) -> None:
        self._averaged_by_framework: set[torch.Tensor] = set()
        self._same_on_all_ranks: set[torch.Tensor] = set()

    def exclude(self, model: nn.Module, averaged: Iterable[torch.Tensor]) -> None:
        """Record a model that has just been wrapped, and the parameters that its wrapper averages."""
        self._averaged_by_framework.update(averaged)
        self._same_on_all_ranks.update(model.parameters())

    def among(self, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
        return [each for each in parameters if each.requires_grad and each not in self._averaged_by_framework]

    def average(self, late: list[nn.Parameter], strategy: distcore.Strategy, device: torch.device) -> None:
        for parameter in late:
            if parameter not in self._same_on_all_ranks:
                copy_from_main_rank(parameter, device)
                self._same_on_all_ranks.add(parameter)
        if late:
            average_gradients(late, strategy)
