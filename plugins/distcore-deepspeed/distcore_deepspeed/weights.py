"""Give every rank rank 0's weights, and collect them again."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_deepspeed import internals
from distcore_torch import ProcessGroupStrategy


def make_model(strategy: ProcessGroupStrategy, source: Any) -> Any:
    """The module, or what the factory makes. Only rank 0's values count.

    ``zero.Init`` shards each parameter as its module is finished, so that a parent's ``nn.init`` call on it silently
    does nothing. Instead, rank 0 calls the factory plainly. Where the model is to be split, the others hold only
    address space, which takes no memory until a tensor is sent.
    """
    if isinstance(source, nn.Module):
        model = source
    elif strategy.plan.parallel.zero_stage == 3 or strategy.plan.parallel.pipeline_stage > 1:
        model = _make_split(strategy, source)
    else:
        model = source()
    if not isinstance(model, nn.Module):
        raise distcore.DistcoreError(f"the model's factory gave {type(model).__name__}; return a torch.nn.Module")
    shapes = [(name, tuple(getattr(value, "ds_shape", value.shape))) for name, value in model.named_parameters()]
    if any(strategy.all_gather(strategy.broadcast(shapes) != shapes)):
        raise distcore.DistcoreError("the ranks have built different models; give each the same parameters")
    return model


def _make_split(strategy: ProcessGroupStrategy, factory: Callable[[], Any]) -> Any:
    before = torch.get_rng_state()
    model = factory() if strategy.is_main else _make_hollow(factory)
    main_before, main_after = strategy.broadcast((before, torch.get_rng_state()))
    if torch.equal(before, main_before):  # ranks that were seeded alike stay alike
        torch.set_rng_state(main_after)
    return model


def _make_hollow(factory: Callable[[], Any]) -> Any:
    def drop_values(module: Any, name: str, parameter: Any) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            _replace(parameter, "meta")

    hook = nn.modules.module.register_module_parameter_registration_hook(drop_values)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about values that go nowhere; rank 0 shows the real warnings
            model = factory()
    except (RuntimeError, NotImplementedError):  # the factory reads its weights
        hook.remove()
        return factory()
    finally:
        hook.remove()
    for parameter in model.parameters() if isinstance(model, nn.Module) else ():
        if parameter.is_meta:
            _replace(parameter, "cpu")
    return model


def _replace(parameter: Any, device: str) -> None:
    """Make it an uninitialised tensor on ``device``, and still the same object, so that ties hold."""
    empty = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
    vars(empty).update(vars(parameter))
    torch.utils.swap_tensors(parameter, empty)


def share(tensor: Any, device: Any) -> None:
    """Move it to the device, with rank 0's values."""
    tensor.data = tensor.data.to(device).contiguous()
    dist.broadcast(tensor.data, 0)


def whole(engine: Any, parameter: Any, keep: bool) -> Any:
    """A copy on the CPU where ``keep``, in full precision where the optimizer has that. It is a collective."""
    value = None
    if parameter.requires_grad and parameter.dtype != torch.float32:
        value = internals.master_weight(engine, parameter)
    if value is not None:
        return value.detach().to("cpu", copy=True) if keep else None
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True) if keep else None
