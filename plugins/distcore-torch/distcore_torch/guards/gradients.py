"""Sum gradients over ranks. For a sharded parameter, each rank works on its local shard."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch.dtensors import is_dtensor, local

_BUCKET_BYTES = 25 << 20


def all_reduce(
    parameters: Sequence[nn.Parameter], group: dist.ProcessGroup, device: torch.device, divisor: int = 1
) -> None:
    """Sum the gradients over a group, many small ones at a time. A rank that lacks a gradient adds zeros."""
    if group.size() == 1:
        return
    for bucket in _buckets(map(dense_gradient, parameters)):
        vectors = [tensor.reshape(-1) for tensor in bucket]
        flat = torch.cat(vectors) if len(vectors) > 1 else vectors[0]
        flat = flat.to(device)
        dist.all_reduce(flat.div_(divisor), group=group)
        for tensor, part in zip(bucket, flat.split([len(vector) for vector in vectors]), strict=True):
            tensor.copy_(part.view_as(tensor))


def average_gradients(
    parameters: Sequence[nn.Parameter], strategy: distcore.Strategy, group: dist.ProcessGroup, device: torch.device
) -> None:
    """Average the gradients over a group. A parameter that no rank has used is left without one."""
    users = strategy.sum_over_ranks([float(parameter.grad is not None) for parameter in parameters])
    all_reduce(list(itertools.compress(parameters, users)), group, device, group.size())


def dense_gradient(parameter: nn.Parameter) -> torch.Tensor:
    """Return this rank's part of the gradient. A sparse gradient is made dense, and a missing one becomes zeros."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return local(parameter.grad)


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        is_unlike = bucket and (tensor.dtype, tensor.device) != (bucket[0].dtype, bucket[0].device)
        if bucket and (is_unlike or size + tensor.nbytes > _BUCKET_BYTES):
            yield bucket
            bucket = []
            size = 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def finish_pending_sums(parameters: Iterable[nn.Parameter]) -> None:
    """A DTensor's gradient may be marked as a partial sum, and is then laid out unlike its parameter."""
    for parameter in parameters:
        if is_dtensor(parameter) and is_dtensor(parameter.grad) and parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def shard_count(parameter: torch.Tensor) -> int:
    """Return the number of different shards that the parameter is split into."""
    if not is_dtensor(parameter):
        return 1
    placements = enumerate(parameter.placements)
    return math.prod(parameter.device_mesh.size(axis) for axis, kind in placements if not kind.is_replicate())
