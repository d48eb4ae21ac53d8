"""Measure and clip gradients that may be sharded, split or sparse."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer


def parameters_of(optimizers: Iterable[Optimizer]) -> list[nn.Parameter]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


@torch.no_grad()  # to_local() otherwise goes through autograd
def local_norm(parameters: list[nn.Parameter]) -> float:
    """The norm of the parts of the gradients that this rank holds."""
    by_device = defaultdict(list)
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if hasattr(gradient, "to_local"):
            gradient = gradient.to_local()
        if gradient.is_sparse:
            gradient = gradient.coalesce().values()
        by_device[gradient.device].append(gradient)
    # get_total_norm() does the same, at three times the cost for a small model.
    norms = [torch.stack(torch._foreach_norm(gradients)).tolist() for gradients in by_device.values()]
    return math.hypot(*itertools.chain.from_iterable(norms))


def clip_by_norm(
    parameters: list[nn.Parameter], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor:
    """Like torch's ``clip_grad_norm_``, which fails when split and unsplit layers put gradients on different meshes."""
    by_mesh = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter)
    norms = []
    for alike in by_mesh.values():
        gradients = [parameter.grad for parameter in alike if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, norm_type, error_if_nonfinite)
        norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    total: torch.Tensor = norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms, norm_type)
    for alike in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(alike, max_norm, total)
    return total
