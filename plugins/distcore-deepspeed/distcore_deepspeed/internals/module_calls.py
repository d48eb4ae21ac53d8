"""Learn of each module call at ZeRO stage 3 before DeepSpeed communicates for it, which no hook of torch's allows."""

from __future__ import annotations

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
    coordinator = coordinator_of(engine)
    # By id, since the hash of a module such as a torchmetrics Metric changes with its state.
    names = {id(module): name or "the model" for name, module in engine.module.named_modules()}

    def begin() -> None:
        listener.begin_model_call()
        reset_step()

    def fetch(module: nn.Module, forward: bool) -> None:
        name = names.get(id(module), type(module).__name__)
        listener.add(name if forward else f"the backward pass of {name}")
        fetch_sub_module(module, forward=forward)

    def finish(module: nn.Module) -> None:
        if module is engine.module:
            listener.add("the model's output" if torch.is_grad_enabled() else "the model's output, without gradients")
        after_forward(module)

    def end_backward() -> None:
        listener.end_backward_pass()
        reduce()

    reset_step = replace(coordinator, "reset_step", torch.compiler.disable(begin))
    fetch_sub_module = replace(coordinator, "fetch_sub_module", torch.compiler.disable(fetch))
    offload = parameter_offload(engine)
    after_forward = replace(offload, "post_sub_module_forward_function", torch.compiler.disable(finish))
    if engine.basic_optimizer is not None:
        reduce = replace(engine.optimizer, "overlapping_partition_gradients_reduce_epilogue", end_backward)
