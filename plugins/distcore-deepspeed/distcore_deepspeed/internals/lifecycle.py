"""Start and stop DeepSpeed's engine, and carry its progress from one engine to another."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.utils import groups
from torch import nn

from distcore_deepspeed.internals.patching import do_nothing, overriding, replace, require

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def initialize(
    module: nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]
) -> deepspeed.DeepSpeedEngine:
    replace(groups, "mpu", None)  # the last pipeline's grid would decide this engine's data-parallel group
    # In half precision at stage 0, DeepSpeed first steps on zero gradients, which ages Adam and decays weights.
    with nullcontext() if optimizer is None else overriding(optimizer, "step", do_nothing):
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    if optimizer is not None and engine.zero_optimization():
        # ZeRO swaps an Adagrad for a new one of its own, whose state a checkpoint would not find.
        replace(engine.optimizer, "optimizer", optimizer)
    return engine


def destroy(*engines: deepspeed.DeepSpeedEngine) -> None:
    """Detach engines from their models, so that another can take those over."""
    for engine in engines:
        engine.destroy()
    sharded = [engine.module for engine in engines if engine.zero_optimization_stage() == 3]
    for name in ("pre_bwd_fn", "post_bwd_fn"):  # the next engine would reuse these, which call an earlier one
        for model in sharded:
            require(model, name)
        for model in sharded:
            for module in model.modules():
                vars(module).pop(name, None)


def loss_scaler(engine: deepspeed.DeepSpeedEngine) -> Any:
    """The object that holds the loss scale of an engine in fp16."""
    is_stage_0 = isinstance(engine.optimizer, FP16_Optimizer | FP16_UnfusedOptimizer)
    return require(engine.optimizer, "loss_scale_config" if is_stage_0 else "loss_scaler")


def _has_dynamic_scale(engine: deepspeed.DeepSpeedEngine) -> bool:
    return bool(engine.fp16_enabled() and engine.dynamic_loss_scale())


def read_progress(engine: deepspeed.DeepSpeedEngine) -> dict[str, Any]:
    """DeepSpeed's counters, its dynamic loss scale and the config's scheduler, as plain data."""
    progress = {name: require(engine, name) for name in COUNTERS}
    if engine.lr_scheduler is not None:
        progress["lr_scheduler"] = engine.lr_scheduler.state_dict()
    if _has_dynamic_scale(engine):
        progress["loss_scaler"] = {name: require(loss_scaler(engine), name) for name in SCALER_FIELDS}
    return progress


def restore_progress(engine: deepspeed.DeepSpeedEngine, progress: Mapping[str, Any]) -> None:
    """Apply whatever ``progress`` has of what ``read_progress`` returns."""
    for name in progress.keys() & COUNTERS:
        replace(engine, name, progress[name])
    if engine.lr_scheduler is not None and progress.get("lr_scheduler") is not None:
        engine.lr_scheduler.load_state_dict(progress["lr_scheduler"])
    if _has_dynamic_scale(engine):
        for name, value in progress.get("loss_scaler", {}).items():
            replace(loss_scaler(engine), name, value)
