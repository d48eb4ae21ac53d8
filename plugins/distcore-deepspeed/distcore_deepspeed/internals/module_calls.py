"""Learn of each module call at ZeRO stage 3 before DeepSpeed communicates for it, which no hook of torch's allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import nn

from distcore_deepspeed.internals.patching import replace, require
from distcore_torch import ProcessGroupStrategy
from distcore_torch.guards import ExpectedCalls


def parameter_offload(engine: deepspeed.DeepSpeedEngine) -> Any:
    """The object that gathers and frees the parameters. With no optimizer, it stands in the optimizer's place."""
    if engine.basic_optimizer is None:
        return engine.optimizer
    return require(engine.optimizer, "parameter_offload")


def coordinator_of(engine: deepspeed.DeepSpeedEngine) -> Any:
    return require(parameter_offload(engine), "get_param_coordinator")()


def check_module_calls(engine: deepspeed.DeepSpeedEngine, strategy: ProcessGroupStrategy) -> ExpectedCalls | None:
    """At stage 3, stop ranks that call different modules from now on. It is a collective."""
    if engine.zero_optimization_stage() < 3 or strategy.plan.world_size == 1:
        return None
    calls = ExpectedCalls(strategy, _explain)
    _report_module_calls(engine, calls)
    return calls


def _explain(difference: str) -> str:
    return (
        f"at ZeRO stage 3 every rank must call the same modules, but {difference}, so the ranks would mix up their "
        "parameters; the weights are unharmed. Use zero_stage 2, or list the class of the module that chooses between "
        "them in deepspeed.config.zero_optimization.leaf_module.classes"
    )


def _report_module_calls(engine: deepspeed.DeepSpeedEngine, calls: ExpectedCalls) -> None:
    """Tell ``calls`` of all that every rank must do in the same order."""
    offload = parameter_offload(engine)
    # By id, since the hash of a module such as a torchmetrics Metric changes with its state.
    names = {id(module): name or "the model" for name, module in engine.module.named_modules()}
    # A model that is small enough to be kept whole gathers nothing, so one rank may look at its output alone.
    gathers = not all(parameter.ds_persist for parameter in engine.module.parameters())

    def name_of(module: nn.Module) -> str:
        return names.get(id(module)) or type(module).__name__

    def involves_all_ranks() -> bool:
        return gathers or torch.is_grad_enabled()

    def before_model() -> None:
        if involves_all_ranks():
            calls.begin_model_call()

    def before_forward(module: nn.Module) -> None:
        if involves_all_ranks():
            calls.add(name_of(module))

    def after_forward(module: nn.Module) -> None:
        if module is engine.module and involves_all_ranks():
            calls.add("the model's output" if torch.is_grad_enabled() else "the model's output, without gradients")

    def before_backward(module: nn.Module) -> None:
        calls.add(f"the backward pass of {name_of(module)}")

    _call_first(coordinator_of(engine), "reset_step", before_model)
    _call_first(offload, "pre_sub_module_forward_function", before_forward)
    _call_first(offload, "post_sub_module_forward_function", after_forward)
    _call_first(offload, "pre_sub_module_backward_function", before_backward)
    if engine.basic_optimizer is not None:
        _call_first(engine.optimizer, "overlapping_partition_gradients_reduce_epilogue", calls.end_backward_pass)


def _call_first(owner: object, name: str, function: Callable[..., None]) -> None:
    """Have ``function`` called before a method, with the same arguments."""

    def both(*arguments: object) -> None:
        function(*arguments)
        method(*arguments)

    method = replace(owner, name, torch.compiler.disable(both))
