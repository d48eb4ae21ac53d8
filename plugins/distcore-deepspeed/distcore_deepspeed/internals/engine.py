"""Drive DeepSpeed's engine from a loop that it was not written for.

DeepSpeed's engine wants to call the model itself, to divide each loss by a fixed count, and to step at the end of a
pipeline's schedule. Here the loss function calls the model, and a step's divisor is known only after its last pass.
"""

# DeepSpeed attaches its state to other objects at run time, where mypy cannot see it.
# mypy: disable-error-code="union-attr"

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.utils import groups
from torch import nn

from distcore_deepspeed.config.secrets import hide_secrets, map_secrets
from distcore_deepspeed.internals import overriding

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def initialize(
    module: nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]
) -> deepspeed.DeepSpeedEngine:
    groups.mpu = None  # the last pipeline's grid would decide this engine's data-parallel group
    with ExitStack() as stack:
        if optimizer is not None:
            # In half precision at stage 0, DeepSpeed first steps on zero gradients, which ages Adam and decays weights.
            stack.enter_context(overriding(optimizer, "step", _do_nothing))
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def destroy(engine: deepspeed.DeepSpeedEngine) -> None:
    """Detach an engine from its model, so that another can take it over."""
    engine.destroy()
    for module in engine.module.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn"):  # stage 3 would reuse these, which call the old engine
            vars(module).pop(name, None)


def backward(engine: deepspeed.DeepSpeedEngine, loss: torch.Tensor) -> None:
    """``engine.backward``, with the bookkeeping that ``engine.forward`` would have attached to the model's output."""
    reset = engine.optimizer.clear_backward_seen_flag if isinstance(engine.optimizer, ZeROOptimizer) else _do_nothing
    reset()
    loss.register_hook(lambda _: engine._backward_prologue())
    engine.backward(loss, scale_wrt_gas=False)
    reset()  # or DeepSpeed would take another model's backward pass for more of this one


@contextmanager
def last_backward_pass(engine: deepspeed.DeepSpeedEngine) -> Iterator[None]:
    """Tell stage 2 that the step comes next. It would otherwise fetch offloaded gradients back to the device there."""
    optimizer = engine.optimizer
    finalizer = "_finalize_cpu_offload_gradient_accumulation"
    if not optimizer.cpu_offload:
        yield
        return
    with overriding(engine, "_is_gradient_accumulation_boundary", True):
        yield
    setattr(optimizer, finalizer, lambda: delattr(optimizer, finalizer))  # it is skipped once


def discard_gradients(engine: deepspeed.DeepSpeedEngine) -> None:
    engine.zero_grad()
    # The wrappers of stages 0 and 1 may have copies. Those of later stages hold only this engine's own gradients.
    if engine.zero_optimization_stage() < 2 and engine.optimizer is not engine.basic_optimizer:
        engine.optimizer.zero_grad()


def loss_scaling(engine: deepspeed.DeepSpeedEngine) -> Callable[[torch.Tensor], torch.Tensor]:
    """In fp16 at stage 0, DeepSpeed 0.20.3 divides gradients by a loss scale that it never multiplied the loss by."""
    scaler = getattr(engine.optimizer, "loss_scale_config", None)
    if scaler is None or not engine.fp16_enabled() or engine.scale(torch.ones((), requires_grad=True) * 1) != 1:
        return lambda loss: loss
    return lambda loss: loss * scaler.cur_scale


@contextmanager
def gradients_scaled(engine: deepspeed.DeepSpeedEngine, scale: float) -> Iterator[None]:
    """ZeRO divides by its loss scale before it clips, wherever the gradients are kept; so adjust that scale."""
    optimizer = engine.optimizer
    divisor = optimizer.loss_scale / scale if scale else float("inf")
    with overriding(optimizer, "custom_loss_scaler", True), overriding(optimizer, "external_loss_scale", divisor):
        yield


def has_loss_scale(config: Mapping[str, Any]) -> bool:
    """Whether DeepSpeed will choose one of the ZeRO optimizers, which ``gradients_scaled`` needs."""
    zero = config["zero_optimization"]
    accumulator = config.get("data_types", {}).get("grad_accum_dtype") or ""
    accumulates_in_fp32 = "32" in accumulator or accumulator == "float"
    is_bf16 = any(config.get(name, {}).get("enabled") for name in ("bf16", "bfloat16"))
    is_offloaded = zero.get("cpu_offload") or zero.get("offload_optimizer", {}).get("device", "none") != "none"
    return bool(zero["stage"] > 1 or (zero["stage"] == 1 and (is_offloaded or not (is_bf16 and accumulates_in_fp32))))


def measured_norm(engine: deepspeed.DeepSpeedEngine) -> float:
    """The norm that an optimizer with flattened parameters has taken in this step."""
    optimizer = engine.optimizer
    if getattr(optimizer, "overflow", False):
        return float("inf")
    return float(optimizer._global_grad_norm)


def replace_update(engine: deepspeed.DeepSpeedEngine, update: Callable[..., None]) -> Callable[..., None]:
    """Have ``update`` called in place of the part of a step that follows the reduction, and return that part."""
    original: Callable[..., None] = engine._take_model_step
    vars(engine)["_take_model_step"] = update
    return original


def mark_skipped(engine: deepspeed.DeepSpeedEngine, is_skipped: bool) -> None:
    """DeepSpeed reads this to decide whether to step the config's scheduler."""
    engine.optimizer.overflow = is_skipped


def skip_non_finite_steps(engine: deepspeed.DeepSpeedEngine) -> None:
    """In bf16, stages 1 and 2 heed a norm that is not finite only if they also scan every gradient, which is slow."""
    if getattr(engine.optimizer, "check_grad_overflow", True) is False and engine.optimizer.compute_grad_norm:
        engine.optimizer.check_grad_overflow = True
        engine.optimizer.check_overflow = _do_nothing
        engine.optimizer.update_offload_overflow_tracker = _do_nothing  # the same scan, for offloaded gradients


def skip_scaling_by_one(engine: deepspeed.DeepSpeedEngine) -> None:
    """ZeRO multiplies every gradient by the clipping factor, even in a step where that is 1."""
    optimizer = engine.optimizer
    rescale = getattr(optimizer, "unscale_and_clip_grads", None)
    if rescale is None or not engine.zero_optimization() or getattr(optimizer, "zenflow", False):
        return

    def rescale_if_needed(gradients: object, norm: torch.Tensor) -> None:
        # DeepSpeed has read the norm already, so comparing it does not wait for the device.
        if optimizer.loss_scale != 1 or (optimizer.clip_grad and norm + 1e-6 > optimizer.clip_grad):
            rescale(gradients, norm)

    optimizer.unscale_and_clip_grads = rescale_if_needed


def copy_back_only_if(engine: deepspeed.DeepSpeedEngine, is_stepped_whole: Callable[[], bool]) -> None:
    """Stage 3 lets CPUAdam write straight to the GPU, at offsets that hold only for a whole master tensor."""
    if can_copy := getattr(engine.optimizer, "_can_copy_back_from_cpu_adam", None):
        engine.optimizer._can_copy_back_from_cpu_adam = lambda index: is_stepped_whole() and can_copy(index)


def progress(engine: deepspeed.DeepSpeedEngine) -> dict[str, Any]:
    """The counters, the loss scale and the config's scheduler, under the keys that DeepSpeed's files have for them."""
    return {
        **(engine.optimizer.state_dict() if engine.fp16_enabled() else {}),
        **{name: getattr(engine, name) for name in _COUNTERS},
        "lr_scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
    }


def restore_progress(engine: deepspeed.DeepSpeedEngine, saved: Mapping[str, Any]) -> None:
    for name in _COUNTERS:
        setattr(engine, name, saved[name])
    if engine.lr_scheduler is not None and saved["lr_scheduler"] is not None:
        engine.lr_scheduler.load_state_dict(saved["lr_scheduler"])
    if engine.fp16_enabled() and engine.dynamic_loss_scale() and saved.get("dynamic_loss_scale"):
        scaler = getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
        values = vars(saved["loss_scaler"]) if "loss_scaler" in saved else saved
        vars(scaler).update({name: values[name] for name in _LOSS_SCALE if name in values})


def write_checkpoint(engine: deepspeed.DeepSpeedEngine, folder: Path, tag: str) -> None:
    """``save_checkpoint`` without its later collectives, which a rank whose write has failed would not reach."""
    with (
        overriding(deepspeed.comm, "barrier", _do_nothing),
        overriding(engine, "config", map_secrets(hide_secrets(engine.config), is_revealed=False)),  # it is saved too
        overriding(engine.optimizer, "checkpoint_event_epilogue", _do_nothing),
    ):
        engine.save_checkpoint(str(folder), tag=tag)


def run_pipeline(engine: PipelineEngine, count: int, is_training: bool) -> None:
    """Send ``count`` micro-batches through. Their gradients wait for ``step_pipeline``."""
    kind = _WithoutStep if is_training else schedule.InferenceSchedule
    engine._compute_loss = True
    engine.total_loss = None
    engine._exec_schedule(kind(micro_batches=count, stages=engine.num_stages, stage_id=engine.stage_id))


def step_pipeline(engine: PipelineEngine) -> None:
    engine._exec_reduce_tied_grads()
    engine._exec_reduce_grads()
    engine._exec_optimizer_step()


class _WithoutStep(schedule.TrainSchedule):
    def steps(self) -> Iterator[list[schedule.PipeInstruction]]:
        later = (schedule.ReduceTiedGrads, schedule.ReduceGrads, schedule.OptimizerStep)
        for commands in super().steps():
            yield [command for command in commands if not isinstance(command, later)]


def _do_nothing(*arguments: object, **keywords: object) -> None:
    pass
