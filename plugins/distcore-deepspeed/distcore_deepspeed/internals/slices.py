"""Find each parameter in the tensors that DeepSpeed hands to the optimizer.

Those master weights are fp32 copies, usually flattened and divided among the data ranks. DeepSpeed has five wrappers
that lay them out, and no common way to ask where a parameter lies.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import nn

from distcore_deepspeed.internals.patching import require


@dataclass(frozen=True)
class Slice:
    """``size`` elements, which begin at ``start`` in the flattened parameter and at ``offset`` in a master tensor."""

    start: int
    offset: int
    size: int

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """The slice's view of a master tensor, or of its gradient or state."""
        return flat.detach().view(-1).narrow(0, self.offset, self.size)


@dataclass(frozen=True, eq=False)
class Master:
    """One tensor that the optimizer updates."""

    tensor: torch.Tensor
    #: The part of the model's weights that DeepSpeed overwrites with it; None where that is on NVMe.
    weights: torch.Tensor | None
    optimizer: torch.optim.Optimizer
    #: The index of its group, among those that DeepSpeed was given.
    group: int
    #: Every parameter that was flattened into it. A slice is empty where other ranks hold all of that parameter.
    slices: dict[nn.Parameter, Slice]
    is_flat: bool = True


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """The shape of the whole parameter, even at stage 3."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def group_slices(sizes: Sequence[int], paddings: Sequence[int] | None, first: int, length: int) -> Iterator[Slice]:
    """Below stage 3, a group's parameters are laid end to end, and a rank holds ``length`` elements from ``first``."""
    position = 0
    for size, padding in zip(sizes, paddings or itertools.repeat(0), strict=False):
        low = max(position, first)
        high = min(position + size, first + length)
        yield Slice(low - position, low - first, high - low) if low < high else Slice(0, 0, 0)
        position += size + padding


def shard_slices(sizes: Sequence[int], rank: int, ranks: int) -> Iterator[Slice]:
    """At stage 3, each parameter is divided among the ranks, and a rank's shards are laid end to end."""
    offset = 0
    for size in sizes:
        shard = -(-size // ranks)
        start = min(rank * shard, size)
        yield Slice(start, offset, min(shard, size - start))
        offset += shard


def find_masters(engine: deepspeed.DeepSpeedEngine) -> list[Master]:
    """Every tensor that this rank's optimizer updates."""
    wrapper = engine.optimizer
    assert wrapper is not None
    if isinstance(wrapper, DeepSpeedZeroOptimizer_Stage3):
        return list(_stage_3_masters(wrapper))
    if isinstance(wrapper, FP16_UnfusedOptimizer):
        return list(_whole_masters(wrapper.optimizer, wrapper.fp16_groups, wrapper.fp32_groups))
    rank = dist.get_rank(engine.seq_data_parallel_group)
    if isinstance(wrapper, DeepSpeedZeroOptimizer):
        groups = wrapper.round_robin_bit16_groups
        paddings = wrapper.round_robin_bit16_padding
        tensors = wrapper.single_partition_of_fp32_groups
        weights = [partitions[rank] for partitions in wrapper.parallel_partitioned_bit16_groups]
    elif isinstance(wrapper, BF16_Optimizer):
        groups = wrapper.bf16_groups
        paddings = None
        tensors = wrapper.fp32_groups_flat_partition
        weights = [partitions[rank] for partitions in wrapper.bf16_partitioned_groups]
    elif isinstance(wrapper, FP16_Optimizer):
        groups = wrapper.fp16_groups
        paddings = None
        tensors = wrapper.fp32_groups_flat
        rank = 0
        weights = wrapper.fp16_groups_flat
    else:
        groups = [group["params"] for group in wrapper.param_groups]
        return list(_whole_masters(wrapper, groups, groups))
    masters = []
    for index, (group, tensor) in enumerate(zip(groups, tensors, strict=True)):
        sizes = [parameter.numel() for parameter in group]
        slices = group_slices(sizes, paddings[index] if paddings else None, rank * tensor.numel(), tensor.numel())
        by_parameter = dict(zip(group, slices, strict=True))
        masters.append(Master(tensor, weights[index], wrapper.optimizer, index, by_parameter))
    return masters


def is_on_nvme(engine: deepspeed.DeepSpeedEngine) -> bool:
    """Whether master tensors or weights are swapped out between steps."""
    if not isinstance(engine.optimizer, DeepSpeedZeroOptimizer_Stage3):
        return False
    return any(require(engine.optimizer, flag) for flag in ("swap_optimizer", "params_in_nvme_and_cpu"))


def is_partitioned(engine: deepspeed.DeepSpeedEngine) -> bool:
    """Whether each data rank holds only its own slices."""
    return bool(engine.zero_optimization()) or isinstance(engine.optimizer, BF16_Optimizer)


def _whole_masters(
    optimizer: torch.optim.Optimizer, groups: Sequence[Sequence[nn.Parameter]], copies: Sequence[Sequence[torch.Tensor]]
) -> Iterator[Master]:
    """Where nothing is flattened, a master tensor is a copy of one parameter, or that parameter itself."""
    for index, group in enumerate(groups):
        for parameter, tensor in zip(group, copies[index], strict=True):
            slices = {parameter: Slice(0, 0, parameter.numel())}
            yield Master(tensor, parameter, optimizer, index, slices, is_flat=False)


def _stage_3_masters(wrapper: DeepSpeedZeroOptimizer_Stage3) -> Iterator[Master]:
    rank = dist.get_rank(wrapper.dp_process_group)
    ranks = dist.get_world_size(wrapper.dp_process_group)
    for index, group in enumerate(wrapper.fp16_groups):
        slices = shard_slices([parameter.ds_numel for parameter in group], rank, ranks)
        yield Master(
            wrapper.fp32_partitioned_groups_flat[index],
            wrapper.fp16_partitioned_groups_flat[index],
            wrapper._sub_group_optimizer(index),
            wrapper.sub_group_to_group_id[index],
            dict(zip(group, slices, strict=True)),
        )
