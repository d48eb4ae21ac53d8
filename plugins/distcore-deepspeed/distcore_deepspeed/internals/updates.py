"""Scale, measure and skip DeepSpeed's updates, for none of which it has a public switch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from distcore_deepspeed.internals.patching import do_nothing, overriding, replace, require


def has_loss_scale(config: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed will choose one of the ZeRO optimizers, for which ``gradients_scaled`` costs nothing."""
    zero = config["zero_optimization"]
    if zero["stage"] != 1:
        return bool(zero["stage"] > 1)
    accumulator = config.get("data_types", {}).get("grad_accum_dtype") or ""
    accumulates_in_fp32 = "32" in accumulator or accumulator == "float"
    is_bf16 = any(config.get(name, {}).get("enabled") for name in ("bf16", "bfloat16"))
    is_offloaded = zero.get("cpu_offload") or zero.get("offload_optimizer", {}).get("device", "none") != "none"
    return bool(is_offloaded or not (is_bf16 and accumulates_in_fp32))


@contextmanager
def gradients_scaled(engine: deepspeed.DeepSpeedEngine, scale: float) -> Iterator[None]:
    """The update in this block multiplies the reduced gradients by ``scale``, before it clips them."""
    wrapper = engine.optimizer
    if isinstance(wrapper, DeepSpeedZeroOptimizer | DeepSpeedZeroOptimizer_Stage3):
        # ZeRO divides by its loss scale, wherever the gradients are kept.
        divisor = require(wrapper, "loss_scale") / scale if scale else math.inf
        with overriding(wrapper, "custom_loss_scaler", True), overriding(wrapper, "external_loss_scale", divisor):
            yield
        return
    if scale != 1:
        for gradient in _whole_gradients(engine):
            gradient.mul_(scale)
    yield


def already_freed(engine: deepspeed.DeepSpeedEngine) -> AbstractContextManager[None]:
    """The context for an update at stage 3 that need not walk the whole model again to free its parameters."""
    return overriding(engine.optimizer, "_partition_all_parameters", do_nothing)


def _whole_gradients(engine: deepspeed.DeepSpeedEngine) -> list[torch.Tensor]:
    if isinstance(engine.optimizer, BF16_Optimizer):
        return list(require(engine.optimizer, "fp32_groups_gradients_flat"))
    return [parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None]


def measured_norm(engine: deepspeed.DeepSpeedEngine) -> float:
    """The norm that an optimizer with flattened parameters has taken in this step."""
    if require(engine.optimizer, "overflow"):
        return math.inf
    return float(require(engine.optimizer, "_global_grad_norm"))


def replace_update(engine: deepspeed.DeepSpeedEngine, update: Callable[..., None]) -> Callable[..., None]:
    """Have ``update`` called in place of the part of a step that follows the reduction, and return that part."""
    original: Callable[..., None] = replace(engine, "_take_model_step", update)
    return original


def was_skipped(engine: deepspeed.DeepSpeedEngine) -> bool:
    return bool(getattr(engine.optimizer, "overflow", False))


def mark_skipped(engine: deepspeed.DeepSpeedEngine, is_skipped: bool) -> None:
    """DeepSpeed reads this to decide whether to step the config's scheduler, from the script's optimizer too."""
    if engine.optimizer is engine.basic_optimizer:
        vars(engine.optimizer)["overflow"] = is_skipped
    else:
        replace(engine.optimizer, "overflow", is_skipped)


def skip_non_finite_steps(engine: deepspeed.DeepSpeedEngine) -> None:
    """In bf16, stages 1 and 2 heed a norm that is not finite only if they also scan every gradient, which is slow."""
    wrapper = engine.optimizer
    if not isinstance(wrapper, DeepSpeedZeroOptimizer):
        return
    if not require(wrapper, "check_grad_overflow") and require(wrapper, "compute_grad_norm"):
        replace(wrapper, "check_grad_overflow", True)
        replace(wrapper, "check_overflow", do_nothing)
        replace(wrapper, "update_offload_overflow_tracker", do_nothing)  # the same scan, for offloaded gradients


def skip_scaling_by_one(engine: deepspeed.DeepSpeedEngine) -> None:
    """ZeRO multiplies every gradient by the clipping factor, even in a step where that is 1."""
    wrapper = engine.optimizer
    if not isinstance(wrapper, DeepSpeedZeroOptimizer | DeepSpeedZeroOptimizer_Stage3) or engine.zenflow:
        return

    def rescale_if_needed(gradients: object, norm: torch.Tensor) -> None:
        # DeepSpeed has read the norm already, so comparing it does not wait for the device.
        if wrapper.loss_scale != 1 or (wrapper.clip_grad and norm + 1e-6 > wrapper.clip_grad):
            rescale(gradients, norm)

    rescale = replace(wrapper, "unscale_and_clip_grads", rescale_if_needed)


def copy_back_only_if(engine: deepspeed.DeepSpeedEngine, is_stepped_whole: Callable[[], bool]) -> None:
    """Stage 3 lets CPUAdam write straight to the GPU, at offsets that hold only for a whole master tensor."""

    def can_copy_whole(index: int) -> bool:
        return is_stepped_whole() and bool(can_copy(index))

    if isinstance(engine.optimizer, DeepSpeedZeroOptimizer_Stage3):
        can_copy = replace(engine.optimizer, "_can_copy_back_from_cpu_adam", can_copy_whole)


def gather_weights(engine: deepspeed.DeepSpeedEngine) -> None:
    """Below stage 3, fill the model's weights from every data rank's master weights. It is a collective."""
    require(engine.optimizer, "update_lp_params")()
