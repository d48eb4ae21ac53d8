"""Compile modules in place, so that no name in the model changes."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable

import torch
from torch import nn

from distcore_torch import internals


def compile_forward(module: nn.Module, compiler: internals.Compiler) -> None:
    """Compile only ``forward``, so that the hooks in which sharding runs its collectives stay uncompiled."""
    if "forward" in vars(module):
        module.forward = _waiting_for_arguments(compiler(module.forward))
    else:  # as a method, so that a deep copy of the module runs on its own weights
        module.forward = types.MethodType(_waiting_for_arguments(compiler(type(module).forward)), module)


def _waiting_for_arguments(compiled: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(compiled)
    def call(*arguments: object, **keywords: object) -> object:
        ready = internals.after_collective
        return compiled(*map(ready, arguments), **{name: ready(value) for name, value in keywords.items()})

    return call


def unwrap(model: nn.Module) -> nn.Module:
    """Remove ``torch.compile``'s wrappers, which rename everything inside them. The modules stay compiled."""
    while found := internals.inside_compiled(model):
        model, compiler = found
        compile_forward(model, compiler)
    for name, child in list(model.named_children()):
        inner = unwrap(child)
        if inner is not child:
            setattr(model, name, inner)
    return model


def compile_unit(unit: nn.Module, *, is_tensor_parallel: bool = False) -> None:
    """Compile a module's forward pass in place, as ``torch.compile: true`` does for each unit.

    Under tensor parallelism it is compiled for each shape, since torch fails on split layers with symbolic ones.
    """
    compile_forward(unit, functools.partial(torch.compile, dynamic=False if is_tensor_parallel else None))
    unit.forward = functools.partial(without_empty_cache, unit.forward)


def compile_losses(model: nn.Module) -> None:
    """Compile a Transformers model's loss, which runs outside its units, on the largest tensor of the step."""
    for module in model.modules():
        if isinstance(getattr(type(module), "loss_function", None), property) and getattr(module, "loss_type", None):
            module.loss_function = torch.compile(module.loss_function)  # type: ignore[assignment, arg-type]


def without_empty_cache(forward: Callable[..., object], /, *arguments: object, **keywords: object) -> object:
    """Call ``forward`` without the empty key-value cache that Transformers hands each layer, even in training.

    A recomputed layer would add to it twice, and a compiled one would be compiled again for each layer's index.
    """
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)

    def kept(value: object) -> object:
        return None if hasattr(value, "get_seq_length") and not value.get_seq_length() else value

    return forward(*map(kept, arguments), **{name: kept(value) for name, value in keywords.items()})
