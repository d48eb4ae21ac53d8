"""Gradients and parameters that are spread over ranks, handled through the part that each rank holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from distcore_torch.dtensors import is_spread, local

_BUCKET_BYTES = 25 << 20


def _in_buckets(tensors: Sequence[Any], device: Any, collective: Callable[[Any], object]) -> None:
    """Run a collective in place, on many small tensors at a time."""
    for bucket in _buckets(tensors):
        flat = (torch.cat([each.reshape(-1) for each in bucket]) if bucket[1:] else bucket[0].reshape(-1)).to(device)
        collective(flat)
        for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    bucket: list[Any] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > _BUCKET_BYTES or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def add_up(parameters: Sequence[Any], group: Any, device: Any, divisor: int = 1) -> None:
    """Sum the gradients over a group. A parameter that no rank has used stays without one."""
    if not parameters or group.size() == 1:
        return
    used = torch.tensor([each.grad is not None for each in parameters], dtype=torch.int32, device=device)
    dist.all_reduce(used, group=group)
    gradients = []
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if count and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif count and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        gradients += [local(parameter.grad)] if count else []
    _in_buckets(gradients, device, lambda flat: dist.all_reduce(flat.div_(divisor), group=group))


def settle(parameters: Sequence[Any]) -> None:
    """Finish the sums that tensor parallelism leaves pending."""
    for parameter in parameters:
        if is_spread(parameter.grad) and parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def shares_of(parameter: Any) -> int:
    """Into how many different parts it is cut."""
    placements = enumerate(parameter.placements) if is_spread(parameter) else ()
    return math.prod(parameter.device_mesh.size(axis) for axis, each in placements if not each.is_replicate())


def squared_norm(by_copies: Mapping[int, Sequence[Any]]) -> float:
    """This rank's part of the squared norm, given its gradients by the number of ranks that hold the same."""
    total = 0.0
    for copies, gradients in by_copies.items():
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        total += float(torch.nn.utils.get_total_norm(dense)) ** 2 / copies
    return total


class Owners:
    """ZeRO-1: each parameter is updated by one rank of a group, which alone keeps its optimizer state.

    torch's ZeroRedundancyOptimizer does the same with an optimizer of its own making, which the user's scheduler
    would not know, and it takes no tensor-parallel parameter.
    """

    def __init__(self, parameters: Sequence[Any], group: Any) -> None:
        self._group = group
        self._shares: list[list[Any]] = [[] for _ in range(group.size())]
        loads = [0] * group.size()
        for parameter in sorted(parameters, key=lambda each: (not each.requires_grad, -each.numel())):
            rank = loads.index(min(loads))
            self._shares[rank].append(parameter)
            loads[rank] += parameter.numel() if parameter.requires_grad else 0
        self.own = self._shares[group.rank()]

    def publish(self) -> None:
        """Send each updated parameter to the ranks that do not own it."""
        works = [
            dist.broadcast(local(parameter).detach(), group=self._group, group_src=rank, async_op=True)
            for rank, share in enumerate(self._shares)
            for parameter in share
            if parameter.requires_grad
        ]
        for work in works:
            work.wait()


def narrow(optimizer: Any, parameters: Sequence[Any]) -> None:
    """Leave the optimizer only these parameters. Its groups all stay, since a scheduler counts them."""
    kept = set(parameters)
    for group in optimizer.param_groups:
        if "param_names" in group:
            group["param_names"] = [n for n, p in zip(group["param_names"], group["params"], strict=True) if p in kept]
        group["params"] = [parameter for parameter in group["params"] if parameter in kept]
    for parameter in [each for each in optimizer.state if each not in kept]:
        del optimizer.state[parameter]
