"""Build the model, and give every rank its part of rank 0's weights."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import distcore_torch
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.build import NVME_BUFFER_SIZE
from distcore_deepspeed.internals import shards
from distcore_deepspeed.internals.slices import Master, shape_of
from distcore_torch.guards import copy_from_main

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: The parameters whose values are still in the files of a pretrained model.
Unread = dict[nn.Parameter, distcore_torch.StoredTensor]


def weights_dtype(config: Mapping[str, Any]) -> torch.dtype:
    switches = settings.precision_switches(config)
    return next((_HALF[name] for name, key in switches.items() if settings.look_up(config, key)), torch.float32)


def make_model(
    engine: distcore_torch.Backend, source: distcore_torch.ModelSource, config: Mapping[str, Any]
) -> tuple[nn.Module, Unread]:
    """The module, or what the factory makes. Only rank 0's values count, apart from those that are left unread.

    ``zero.Init`` shards a parameter as soon as its module is finished, so a parent's ``nn.init`` on it silently does
    nothing. Instead rank 0 calls the factory plainly, and the others hold only untouched address space.
    """
    parallel = engine.strategy.plan.parallel
    unread: Unread = {}
    if isinstance(source, nn.Module) or (parallel.zero_stage < 3 and parallel.pipeline_stage == 1):
        model = source if isinstance(source, nn.Module) else source()
        engine.require_same_model(model)
        values: dict[str, torch.Tensor | distcore_torch.StoredTensor] = {}
    else:
        is_quantized = settings.look_up(config, f"{settings.ZERO}.zero_quantized_nontrainable_weights")
        has_plain_shards = parallel.zero_stage == 3 and not settings.nvme_blocks(config) and not is_quantized
        model, values = engine.build_on_meta_device(source, defers_reads=has_plain_shards)
    for name, parameter in model.named_parameters():
        value = values.pop(name, None)
        if isinstance(value, distcore_torch.StoredTensor):
            unread[parameter] = value
            value = None
        if parameter.is_meta:
            engine.replace_data(parameter, torch.empty_like(parameter, device="cpu") if value is None else value)
        parameter.data = parameter.data.contiguous()  # DeepSpeed cannot send another format, such as channels_last
    _allocate_buffers(model)
    return model, unread


def _allocate_buffers(model: nn.Module) -> None:
    """On a rank that built the model without values, a buffer that was computed from a weight has no memory yet."""
    allocated = {buffer: torch.empty_like(buffer, device="cpu") for buffer in model.buffers() if buffer.is_meta}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer in allocated:
                setattr(module, name, allocated[buffer])


def read_shards(unread: Unread) -> None:
    """Once the parameters are sharded, fill this rank's shards from the files."""
    for parameter, stored in unread.items():
        sharded: Any = parameter  # DeepSpeed has given it more attributes
        piece = shards.slice_of(parameter)
        _read_into(piece.of(sharded.ds_tensor), stored, piece.start)


def read_master_weights(masters: Iterable[Master], unread: Unread) -> None:
    """DeepSpeed has copied them from shards that it had rounded to half precision."""
    for master in masters:
        for parameter, piece in master.slices.items():
            if parameter in unread:
                _read_into(piece.of(master.tensor), unread[parameter], piece.start)


def _read_into(flat: torch.Tensor, stored: distcore_torch.StoredTensor, start: int) -> None:
    """A shard is a run of elements, which may begin and end within a row."""
    if len(flat):
        width = stored.shape[1:].numel()
        rows = stored.read((slice(start // width, math.ceil((start + len(flat)) / width)),))
        flat.copy_(rows.view(-1).narrow(0, start % width, len(flat)))


def unrounded_weights(
    strategy: distcore_torch.ProcessGroupStrategy, model: nn.Module, dtype: torch.dtype, unread: Unread
) -> dict[nn.Parameter, torch.Tensor]:
    """The weights that DeepSpeed will round before it copies them to its master weights. Only rank 0 keeps values."""
    if dtype == torch.float32:
        return {}
    return {
        parameter: parameter.data if strategy.is_main else torch.empty(()).expand(parameter.shape)
        for parameter in model.parameters()
        if parameter.requires_grad and not hasattr(parameter, "ds_shape") and parameter not in unread
    }


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Move every buffer to the device, with rank 0's values."""
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device).contiguous()
    copy_from_main(model.buffers(), device)


def share_buffers(module: nn.Module, device: torch.device, group: dist.ProcessGroup) -> None:
    """Give every rank of ``group`` the first one's values of the buffers that belong to the model's state."""
    buffers = set(module.buffers())
    if buffers:
        tensors = [value for value in module.state_dict(keep_vars=True).values() if isinstance(value, torch.Tensor)]
        copy_from_main([tensor for tensor in tensors if tensor in buffers], device, group)


def place(
    strategy: distcore_torch.ProcessGroupStrategy, model: nn.Module, config: dict[str, Any], dtype: torch.dtype
) -> None:
    """Prepare a model that is not a pipeline for ``deepspeed.initialize``. At stage 3 it shards the weights."""
    place_buffers(model, strategy.device)
    if dtype != torch.float32:
        model.register_forward_pre_hook(lambda _, *inputs: cast_floats(inputs, dtype), with_kwargs=True)
    if strategy.plan.parallel.zero_stage < 3:
        if dtype == torch.float32:  # otherwise DeepSpeed moves them, once it has halved them on the host
            model.to(strategy.device)
        return
    swapped = settings.nvme_blocks(config).get("offload_param")
    if swapped and swapped.get("buffer_size", NVME_BUFFER_SIZE) == NVME_BUFFER_SIZE:
        largest = max(shape_of(parameter).numel() for parameter in model.parameters())
        swapped["buffer_size"] = math.ceil(largest / strategy.plan.world_size / 2**20) * 2**20
    shards.shard(model, config, dtype)
    model.to(strategy.device)  # the parameters are empty by now, but a module may move more, as a Metric does


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """DeepSpeed's half precision is that of the weights, so the model's inputs must follow."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() and dtype != torch.float32 else value
    if type(value) is dict:
        return {key: cast_floats(inner, dtype) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(cast_floats(inner, dtype) for inner in value)
    return value
