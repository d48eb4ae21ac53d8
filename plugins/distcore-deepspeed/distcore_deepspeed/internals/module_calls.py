"""Learn of each module call at ZeRO stage 3 before DeepSpeed communicates for it, which no hook of torch's allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import deepspeed
import torch
from torch import nn

from distcore_deepspeed.internals.patching import replace, require


class Listener(Protocol):
    def add(self, call: str) -> None: ...

    def begin_model_call(self) -> None: ...

    def end_backward_pass(self) -> None: ...


def parameter_offload(engine: deepspeed.DeepSpeedEngine) -> Any:
    """The object that gathers and frees the parameters. With no optimizer, it stands in the optimizer's place."""
    if engine.basic_optimizer is None:
        return engine.optimizer
    return require(engine.optimizer, "parameter_offload")


def coordinator_of(engine: deepspeed.DeepSpeedEngine) -> Any:
    return require(parameter_offload(engine), "get_param_coordinator")()


def report_module_calls(engine: deepspeed.DeepSpeedEngine, listener: Listener) -> None:
    """Tell ``listener`` of all that every rank must do in the same order."""
    offload = parameter_offload(engine)
    # By id, since the hash of a module such as a torchmetrics Metric changes with its state.
    names = {id(module): name or "the model" for name, module in engine.module.named_modules()}
    # A model that is small enough to be kept whole gathers nothing, so one rank may look at its output alone.
    gathers = not all(parameter.ds_persist for parameter in engine.module.parameters())

    def name_of(module: nn.Module) -> str:
        return names.get(id(module), type(module).__name__)

    def involves_all_ranks() -> bool:
        return gathers or torch.is_grad_enabled()

    def before_model() -> None:
        if involves_all_ranks():
            listener.begin_model_call()

    def before_forward(module: nn.Module) -> None:
        if involves_all_ranks():
            listener.add(name_of(module))

    def after_forward(module: nn.Module) -> None:
        if module is engine.module and involves_all_ranks():
            listener.add("the model's output" if torch.is_grad_enabled() else "the model's output, without gradients")

    def before_backward(module: nn.Module) -> None:
        listener.add(f"the backward pass of {name_of(module)}")

    _call_first(coordinator_of(engine), "reset_step", before_model)
    _call_first(offload, "pre_sub_module_forward_function", before_forward)
    _call_first(offload, "post_sub_module_forward_function", after_forward)
    _call_first(offload, "pre_sub_module_backward_function", before_backward)
    if engine.basic_optimizer is not None:
        _call_first(engine.optimizer, "overlapping_partition_gradients_reduce_epilogue", listener.end_backward_pass)


def _call_first(owner: object, name: str, function: Callable[..., None]) -> None:
    """Have ``function`` called before a method, with the same arguments."""

    def both(*arguments: object) -> None:
        function(*arguments)
        method(*arguments)

    method = replace(owner, name, torch.compiler.disable(both))
