"""Build the model, and give every rank its part of rank 0's weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import distcore_torch
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.build import NVME_BUFFER_SIZE
from distcore_deepspeed.internals import shards
from distcore_deepspeed.internals.slices import shape_of

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def weights_dtype(config: Mapping[str, Any]) -> torch.dtype:
    switches = settings.precision_switches(config)
    return next((_HALF[name] for name, key in switches.items() if settings.look_up(config, key)), torch.float32)


def make_model(engine: distcore_torch.Engine, source: distcore_torch.ModelSource) -> nn.Module:
    """The module, or what the factory makes. Only rank 0's values count.

    ``zero.Init`` shards a parameter as soon as its module is finished, so a parent's ``nn.init`` on it silently does
    nothing. Instead rank 0 calls the factory plainly, and the others hold only untouched address space.
    """
    parallel = engine.strategy.plan.parallel
    if isinstance(source, nn.Module) or (parallel.zero_stage < 3 and parallel.pipeline_stage == 1):
        model = source if isinstance(source, nn.Module) else source()
        engine.require_same_model(model)
        values: dict[str, torch.Tensor] = {}
    else:
        model, values = engine.build_on_meta_device(source)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            engine.replace_data(
                parameter, values.pop(name) if name in values else torch.empty_like(parameter, device="cpu")
            )
        parameter.data = parameter.data.contiguous()  # DeepSpeed cannot send another format, such as channels_last
    return model


def unrounded_weights(
    strategy: distcore_torch.ProcessGroupStrategy, model: nn.Module, dtype: torch.dtype
) -> dict[nn.Parameter, torch.Tensor]:
    """The weights that DeepSpeed will round before it copies them to its master weights. Only rank 0 keeps values."""
    return {
        each: each.data if strategy.is_main else torch.empty(()).expand(each.shape)
        for each in model.parameters()
        if dtype != torch.float32 and each.requires_grad and not hasattr(each, "ds_shape")
    }


def copy_from_main(tensor: torch.Tensor, device: torch.device) -> None:
    """Move a tensor to the device, with rank 0's values."""
    tensor.data = tensor.data.to(device).contiguous()
    dist.broadcast(tensor.data.view(-1).view(torch.uint8), 0)


def share_buffers(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Give every rank of ``group`` the first one's values of the buffers that belong to the model's state."""
    buffers = set(module.buffers())
    for value in module.state_dict(keep_vars=True).values() if buffers and group.size() > 1 else ():
        if isinstance(value, torch.Tensor) and value in buffers:
            value.data = value.data.contiguous()
            dist.broadcast(value.data.view(-1).view(torch.uint8), group=group, group_src=0)


def place(
    strategy: distcore_torch.ProcessGroupStrategy, model: nn.Module, config: dict[str, Any], dtype: torch.dtype
) -> None:
    for buffer in model.buffers():
        copy_from_main(buffer, strategy.device)
    if dtype != torch.float32:
        model.register_forward_pre_hook(lambda _, *inputs: cast_floats(inputs, dtype), with_kwargs=True)
    if strategy.plan.parallel.zero_stage < 3:
        model.to(strategy.device)
        return
    swapped = settings.nvme_blocks(config).get("offload_param")
    if swapped and swapped.get("buffer_size", NVME_BUFFER_SIZE) == NVME_BUFFER_SIZE:
        largest = max(shape_of(parameter).numel() for parameter in model.parameters())
        swapped["buffer_size"] = math.ceil(largest / strategy.plan.world_size / 2**20) * 2**20
    shards.shard(model, config, dtype)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """DeepSpeed's half precision is that of the weights, so the model's inputs must follow."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() and dtype != torch.float32 else value
    if type(value) is dict:
        return {key: cast_floats(inner, dtype) for key, inner in value.items()}
    return type(value)(cast_floats(inner, dtype) for inner in value) if type(value) in (list, tuple) else value
