"""Every use that the Engine makes of DeepSpeed's private API.

DeepSpeed's engine wants to call the model itself, to divide each loss by a fixed count, and to step at the end of a
pipeline's schedule. Here the loss function calls the model, and a step's divisor is known only after its last pass.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe import schedule
from deepspeed.utils import groups

import distcore

_TESTED = (0, 20)


def require_version() -> None:
    release = (deepspeed.__version_major__, deepspeed.__version_minor__)
    message = f"prepare() is tested on DeepSpeed {_TESTED[0]}.{_TESTED[1]}, and this is {deepspeed.__version__}"
    if release < _TESTED:
        raise distcore.PluginError(f"{message}; upgrade it, or hand strategy.native to deepspeed.initialize")
    if release > _TESTED:
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)


def forget_groups() -> None:
    """Drop what DeepSpeed remembers of a process group that is gone."""
    deepspeed.comm.comm.cdb = groups._WORLD_GROUP = None
    forget_pipeline()


def forget_pipeline() -> None:
    """The last pipeline's grid would otherwise decide the data-parallel group of the next engine."""
    groups.mpu = None


def shard_as(model: Any, dtype: Any) -> None:
    """``zero.Init`` applies its ``dtype`` to an existing model's parameters only where they have this mark."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter._ds_zero_init_dtype = dtype


@contextmanager
def showing_shapes(model: Any) -> Iterator[None]:
    """Stage 3 leaves every parameter an empty vector, so ``p.ndim > 1`` would choose none of them for weight decay.

    Inside this block each has its shape, and no memory or values behind it.
    """
    emptied = {each: each.data for each in model.parameters() if hasattr(each, "ds_shape") and not each.numel()}
    for parameter, data in emptied.items():
        parameter.data = data.new_zeros(()).expand(parameter.ds_shape)
    try:
        yield
    finally:
        for parameter, data in emptied.items():
            parameter.data = data


@contextmanager
def without_trial_step(optimizer: Any) -> Iterator[None]:
    """In half precision at stage 0, DeepSpeed first steps on zero gradients, which ages Adam and decays weights."""
    step = vars(optimizer).get("step")  # a scheduler has put its wrapper here
    optimizer.step = lambda *arguments, **keywords: None
    try:
        yield
    finally:
        del optimizer.step
        vars(optimizer).update({} if step is None else {"step": step})


def backward(engine: Any, loss: Any) -> None:
    """``engine.backward``, with the bookkeeping that ``engine.forward`` would have attached to the model's output."""
    if isinstance(engine.optimizer, ZeROOptimizer):
        engine.optimizer.clear_backward_seen_flag()
    loss.register_hook(lambda _: engine._backward_prologue())
    engine.backward(loss, scale_wrt_gas=False)


def loss_scaling(engine: Any) -> Callable[[Any], Any]:
    """In fp16 at stage 0, DeepSpeed 0.20.3 divides gradients by a loss scale that it never multiplied the loss by."""
    scaler = getattr(engine.optimizer, "loss_scale_config", None)
    if scaler is None or not engine.fp16_enabled() or engine.scale(torch.ones((), requires_grad=True) * 1) != 1:
        return lambda loss: loss
    return lambda loss: loss * scaler.cur_scale


@contextmanager
def gradients_scaled(engine: Any, scale: float) -> Iterator[None]:
    """ZeRO divides by its loss scale before it clips, wherever the gradients are kept; so adjust that scale."""
    optimizer = engine.optimizer
    before = optimizer.custom_loss_scaler, optimizer.external_loss_scale
    divisor = optimizer.loss_scale / scale if scale else float("inf")
    optimizer.custom_loss_scaler, optimizer.external_loss_scale = True, divisor
    try:
        yield
    finally:
        optimizer.custom_loss_scaler, optimizer.external_loss_scale = before


def has_loss_scale(config: dict[str, Any]) -> bool:
    """Whether DeepSpeed will choose one of the ZeRO optimizers, which ``gradients_scaled`` needs."""
    zero = config["zero_optimization"]
    accumulates_in_fp32 = (
        "32" in (kind := config.get("data_types", {}).get("grad_accum_dtype") or "") or kind == "float"
    )
    is_bf16 = any(config.get(name, {}).get("enabled") for name in ("bf16", "bfloat16"))
    is_offloaded = zero.get("cpu_offload") or zero.get("offload_optimizer", {}).get("device", "none") != "none"
    return zero["stage"] > 1 or (zero["stage"] == 1 and bool(is_offloaded or not (is_bf16 and accumulates_in_fp32)))


def measured_norm(engine: Any) -> float:
    """The norm that an optimizer with flattened parameters has taken in this step."""
    optimizer = engine.optimizer
    if getattr(optimizer, "overflow", False):
        return float("inf")
    return float(optimizer._global_grad_norm)


def whole_masters(engine: Any) -> dict[Any, Any] | None:
    """For each of the model's parameters, the one that the optimizer updates; None where those are flattened."""
    optimizer = engine.optimizer
    if isinstance(optimizer, FP16_UnfusedOptimizer):
        return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))
    if optimizer is engine.basic_optimizer:
        return {parameter: parameter for group in optimizer.param_groups for parameter in group["params"]}
    return None


def run_pipeline(engine: Any, count: int, is_training: bool) -> None:
    """Send ``count`` micro-batches through. Gradients are reduced, and wait for ``step_pipeline``."""
    kind = _WithoutStep if is_training else schedule.InferenceSchedule
    engine._compute_loss, engine.total_loss = True, None
    engine._exec_schedule(kind(micro_batches=count, stages=engine.num_stages, stage_id=engine.stage_id))


def step_pipeline(engine: Any) -> None:
    engine._exec_optimizer_step()


class _WithoutStep(schedule.TrainSchedule):  # type: ignore[misc]
    def steps(self) -> Iterator[list[Any]]:
        for commands in super().steps():
            yield [command for command in commands if not isinstance(command, schedule.OptimizerStep)]


@contextmanager
def reading_universal(engine: Any) -> Iterator[None]:
    """The format is otherwise fixed when the engine is built, before the checkpoint's world is known."""
    engine._config.load_universal_checkpoint = True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = False


def keep_clipping(engine: Any) -> None:
    """Loading a checkpoint replaces the config's clipping with that of the job that saved it."""
    if isinstance(engine.optimizer, ZeROOptimizer | BF16_Optimizer):
        engine.optimizer.clip_grad = engine.gradient_clipping()
