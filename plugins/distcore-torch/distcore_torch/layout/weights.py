"""Copy rank 0's weights to every rank, without every rank holding all of them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Mapping

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch import internals
from distcore_torch.data import randomness
from distcore_torch.dtensors import is_dtensor, region_of
from distcore_torch.guards.memory import require_separate_memory
from distcore_torch.guards.weights import bytes_of
from distcore_torch.layout.constants import checksums_of_constants
from distcore_torch.stored import DeferredReads, StoredTensor
from distcore_torch.strategy.group import ProcessGroupStrategy

#: Parameters' values by name. Every rank has those that are still in files, and only the main rank has the others.
Values = dict[str, torch.Tensor | StoredTensor]


def _swap(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """Swap in ``data``. It raises RuntimeError where a graph holds the parameter, as under weight_norm."""
    new = nn.Parameter(data, requires_grad=parameter.requires_grad)
    vars(new).update(vars(parameter) | vars(new))
    hooks = internals.gradient_hooks_of(parameter)
    torch.utils.swap_tensors(parameter, new)
    internals.set_gradient_hooks(parameter, hooks)  # autograd knew them as the old data's


def replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """Change what a parameter holds, even to or from the meta device. It stays the same object, so ties remain."""
    try:
        _swap(parameter, data)
    except RuntimeError:
        if not data.is_meta:  # emptying it would free nothing, since the graph keeps its memory
            parameter.data = data


def move_to_meta_device(parameter: nn.Parameter) -> None:
    """Free a parameter's memory, and keep its shape."""
    if not parameter.is_meta:
        replace_data(parameter, torch.empty_like(parameter, device="meta"))


def build_on_meta_device(
    strategy: ProcessGroupStrategy, factory: Callable[[], nn.Module], defers_reads: bool = True
) -> tuple[nn.Module, Values]:
    """Return the factory's model with its parameters on the meta device, and their values."""
    before = randomness.capture(strategy.device)
    reads = DeferredReads(is_split=True)
    if defers_reads:
        factory = reads.watching()(factory)
    model = factory() if strategy.is_main else _build_without_values(factory, before, strategy.device)
    after = randomness.capture(strategy.device)
    constants = checksums_of_constants(model) if after != before else set()
    main_before, main_after, main_constants = strategy.broadcast((before, after, constants))
    # A rank that draws no weights gets other numbers for whatever the factory draws after them.
    if not constants <= main_constants:
        randomness.restore(before, strategy.device)
        model = factory()
    # Ranks that were seeded alike must stay alike, although only one of them has drawn the weights.
    alike = {name: main_after[name] for name, state in main_before.items() if before.get(name) == state}
    randomness.restore(alike, strategy.device)
    require_same(strategy, model)
    require_separate_memory(strategy, model)
    values: Values = {}
    if strategy.is_main:
        values.update({name: parameter.detach() for name, parameter in model.named_parameters()})
    for name, reference in strategy.broadcast(reads.references(model)).items():
        values[name] = reads.resolve(reference)
    for parameter in model.parameters():
        move_to_meta_device(parameter)
    reads.read_remaining()
    return model, values


def build_whole(factory: Callable[[], nn.Module]) -> nn.Module:
    """Return the factory's model. Stored weights are read last, in their final type, so never held twice."""
    reads = DeferredReads(is_split=False)
    with reads.watching():
        model = factory()
    reads.read_remaining()
    return model


def _build_without_values(
    factory: Callable[[], nn.Module], generators: Mapping[str, bytes], device: torch.device
) -> nn.Module:
    # Unlike `with torch.device("meta")`, this leaves buffers and plain tensors real, and from_pretrained() allows it.
    try:
        with nn.modules.module.register_module_parameter_registration_hook(lambda _, __, new: move_to_meta_device(new)):
            model = factory()
        for parameter in model.parameters():  # one that cannot be swapped now could not be filled later
            _swap(parameter, torch.empty_like(parameter, device="meta"))
        return model
    except Exception:  # the factory reads, moves or computes with its weights; any other error is raised again below
        randomness.restore(generators, device)
    return factory()


def require_same(strategy: ProcessGroupStrategy, model: nn.Module) -> None:
    """Refuse a model that differs between ranks, which would otherwise wait in collectives that do not match."""
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    lazy = next((name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)), None)
    if lazy:
        raise distcore.ConfigError.of(
            "model", f"{lazy} belongs to a lazy module, and has no shape yet", "call the model once beforehand"
        )
    outline = repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()])
    empty = next((name for name, tensor in tensors.items() if tensor.is_meta), None)
    models = strategy.all_gather((zlib.crc32(outline.encode()), empty))
    main_checksum, empty_on_main = models[0]
    if empty_on_main:
        hint = "pass a function that makes the model, and do not put it on the meta device"
        raise distcore.ConfigError.of("model", f"{empty_on_main} has no values on rank 0", hint)
    for rank, (checksum, _) in enumerate(models):
        if checksum != main_checksum:
            raise distcore.DistcoreError(f"rank {rank}'s model differs from rank 0's in a tensor's name, shape or type")


def fill(
    parameters: Mapping[str, nn.Parameter],
    held: Collection[str],
    values: Values,
    device: torch.device,
    shard_device: torch.device,
) -> None:
    """Fill the ``held`` parameters with their shares of ``values``, which are read from files or sent one at a time."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    for name, parameter in parameters.items():
        value = values.pop(name, None)
        if isinstance(value, StoredTensor):
            if name in held:
                replace_data(parameter, _read_share(value, parameter, device, shard_device))
            continue
        if value is not None:
            whole = value.to(device).contiguous()
        else:
            whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        dist.broadcast(bytes_of(whole), 0)
        if name in held and isinstance(parameter, DTensor):
            share = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            replace_data(parameter, share.to(shard_device, copy=True))
        elif name in held:
            replace_data(parameter, whole)


def _read_share(
    stored: StoredTensor, parameter: nn.Parameter, device: torch.device, shard_device: torch.device
) -> torch.Tensor:
    share = stored.read(region_of(parameter))
    if not is_dtensor(parameter):
        return share.to(device)
    mesh = parameter.device_mesh
    placements = parameter.placements
    sharded = type(parameter).from_local(share, mesh, placements, shape=parameter.shape, stride=parameter.stride())
    return sharded.to(shard_device)
