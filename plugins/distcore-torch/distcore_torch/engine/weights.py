"""Give every rank rank 0's weights, without every rank holding all of them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch.checkpoint import randomness
from distcore_torch.engine.parts import refuse
from distcore_torch.group import ProcessGroupStrategy


def _swap(parameter: Any, data: Any) -> None:
    """Raises RuntimeError where an autograd graph holds the parameter, as after a trial pass or under weight_norm."""
    new = nn.Parameter(data, requires_grad=parameter.requires_grad)
    vars(new).update(vars(parameter) | vars(new))
    torch.utils.swap_tensors(parameter, new)


def replace_data(parameter: Any, data: Any) -> None:
    """Change what a parameter holds, even across the meta device, while every tie to it stays."""
    try:
        _swap(parameter, data)
    except RuntimeError:
        if not data.is_meta:  # emptying it would free nothing, since the graph keeps its memory
            parameter.data = data


def hollow(parameter: Any) -> None:
    """Free a parameter's memory, and keep its shape."""
    if not parameter.is_meta:
        replace_data(parameter, torch.empty_like(parameter, device="meta"))


def build_hollow(strategy: ProcessGroupStrategy, factory: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """The factory's model with hollow parameters; and their values, which only the main rank has."""
    before = randomness.capture(strategy.device)
    model = factory() if strategy.is_main else _without_values(factory, before, strategy.device)
    # Ranks that were seeded alike must stay alike, although only one of them has drawn the weights.
    main_before, main_after = strategy.broadcast((before, randomness.capture(strategy.device)))
    randomness.restore({n: main_after[n] for n in randomness.shared_by([main_before, before])}, strategy.device)
    require_same(strategy, model)
    values = {name: parameter.detach() for name, parameter in model.named_parameters() if strategy.is_main}
    for parameter in model.parameters():
        hollow(parameter)
    return model, values


def _without_values(factory: Callable[[], Any], generators: Mapping[str, bytes], device: Any) -> Any:
    # Unlike `with torch.device("meta")`, this leaves buffers and plain tensors real, and from_pretrained() allows it.
    try:
        with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: hollow(new)):
            model = factory()
        for parameter in model.parameters():  # one that cannot be swapped now could not be filled later
            _swap(parameter, torch.empty_like(parameter, device="meta"))
        return model
    except Exception:  # it reads, moves or computes with its own weights; any other fault is raised again below
        randomness.restore(generators, device)
    return factory()


def require_same(strategy: ProcessGroupStrategy, model: Any) -> None:
    """Ranks with different models would otherwise wait in collectives that do not match."""
    if not isinstance(model, nn.Module):
        refuse("model", f"the factory gave {type(model).__name__}", "return a torch.nn.Module")
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    outline = repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()])
    empty = next((name for name, tensor in tensors.items() if tensor.is_meta), None)
    models = strategy.all_gather((zlib.crc32(outline.encode()), empty))
    if models[0][1]:
        refuse("model", f"{models[0][1]} has no values on rank 0", "pass a function that makes the model, off meta")
    if odd := [rank for rank, (checksum, _) in enumerate(models) if checksum != models[0][0]]:
        raise distcore.DistcoreError(f"rank {odd[0]}'s model differs from rank 0's in a tensor's name, shape or type")


def copy_from_main(tensors: list[Any], device: Any, group: Any = None) -> None:
    """Overwrite ``tensors`` with those of the group's first rank."""
    for tensor in tensors if dist.get_world_size(group) > 1 else ():
        if tensor.is_meta:
            torch.utils.swap_tensors(tensor, _like(tensor, torch.empty_like(tensor, device="cpu")))
        moved = tensor.detach().to(device).contiguous()
        dist.broadcast(_bytes_of(moved), group=group, group_src=0)
        tensor.detach().copy_(moved)


def fill(parameters: Mapping[str, Any], held: set[str], values: dict[str, Any], device: Any, home: Any) -> None:
    """Give the ``held`` hollow parameters their shares, on ``home``. One whole tensor is in flight at a time."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    for name, parameter in parameters.items():
        if name in values:
            whole = values.pop(name).to(device).contiguous()
        else:
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        dist.broadcast(_bytes_of(whole), 0)
        if name in held and isinstance(parameter, DTensor):
            share = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            replace_data(parameter, share.to(home, copy=True))
        elif name in held:
            replace_data(parameter, whole)


def _like(old: Any, data: Any) -> Any:
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data


def _bytes_of(tensor: Any) -> Any:
    """Not every type can be sent as itself."""
    return tensor.view(-1).view(torch.uint8)
