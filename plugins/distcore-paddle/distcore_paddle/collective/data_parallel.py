"""The collectives between ranks that hold the same layers and read different data."""

from __future__ import annotations

from collections.abc import Container, Sequence

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group

from distcore_paddle.collective.buckets import Bucket, buckets_of
from distcore_paddle.collective.workarounds.tensors import gradient_of, has_values, make_gradient_contiguous
from distcore_paddle.options import PaddlePlan


class DataParallelGroups:
    """fleet's two data axes: the sharding group splits the optimizer's state, and the replicas repeat that group."""

    def __init__(self, plan: PaddlePlan) -> None:
        self.size = plan.layout.size("data")
        self.shard_size = plan.layout.size("shard")
        self._shards: Group | None = None
        self._replicas: Group | None = None
        if self.shard_size > 1:
            self._shards = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
        if self.size > self.shard_size:
            self._replicas = fleet.get_hybrid_communicate_group().get_data_parallel_group()
        self.shard_rank: int = self._shards.rank if self._shards else 0
        self.is_first_replica: bool = self._replicas is None or self._replicas.rank == 0
        self._groups = [group for group in (self._shards, self._replicas) if group]

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Copy the first data rank's values to the other data ranks, but for buffers that some rank has not filled."""
        unfilled = self.on_any_rank([not has_values(tensor) for tensor in tensors])
        for tensor, is_unfilled in zip(tensors, unfilled, strict=True):
            if is_unfilled:
                continue
            for group in self._groups:
                paddle.distributed.broadcast(tensor.detach(), group.ranks[0], group)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        if not (self._groups and flags):
            return list(flags)
        counts = paddle.to_tensor([1 if flag else 0 for flag in flags], "int32")
        for group in self._groups:
            paddle.distributed.all_reduce(counts, group=group)
        return [bool(count) for count in counts.numpy()]

    def sum_gradients(self, owned: Sequence[tuple[Tensor, int]], kept_apart: Container[int]) -> list[Bucket]:
        """Add up each parameter's gradient on the sharding rank that owns it. Return this rank's, and free the rest.

        The parameters whose ids are ``kept_apart`` each get a bucket of their own.
        """
        if self._groups:
            for parameter, _ in owned:
                make_gradient_contiguous(parameter)
        if self._shards:
            for parameter, owner in owned:
                paddle.distributed.reduce(gradient_of(parameter), self._shards.ranks[owner], group=self._shards)
                if owner != self.shard_rank:
                    parameter.clear_gradient(False)
        own = [parameter for parameter, owner in owned if owner == self.shard_rank]
        if not self._replicas:
            return [Bucket([parameter]) for parameter in own]
        buckets = buckets_of(own, kept_apart)
        for bucket in buckets:
            self.sum_over_replicas(bucket.gradient)
        return buckets

    def sum_over_replicas(self, gradient: Tensor) -> None:
        paddle.distributed.all_reduce(gradient, group=self._replicas)

    def share_updates(self, owned: Sequence[tuple[Tensor, int]]) -> None:
        if self._shards:
            for parameter, owner in owned:
                paddle.distributed.broadcast(parameter.detach(), self._shards.ranks[owner], self._shards)
