"""Run backward passes, and a pipeline's schedule, from a loop that DeepSpeed's engine was not written for.

That engine wants to call the model itself, to divide each loss by a fixed count, and to step at the end of a pipeline's
schedule. Here the loss function calls the model, and a step's divisor is known only after its last pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import deepspeed
import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine

from distcore_deepspeed.internals.lifecycle import loss_scaler
from distcore_deepspeed.internals.patching import do_nothing, replace


def backward(engine: deepspeed.DeepSpeedEngine, loss: torch.Tensor) -> None:
    """``engine.backward``, with the bookkeeping that ``engine.forward`` would have attached to the model's output."""
    reset = engine.optimizer.clear_backward_seen_flag if isinstance(engine.optimizer, ZeROOptimizer) else do_nothing
    reset()
    loss.register_hook(lambda _: engine._backward_prologue())
    engine.backward(loss, scale_wrt_gas=False)
    reset()  # or DeepSpeed would take another model's backward pass for more of this one


def discard_gradients(engine: deepspeed.DeepSpeedEngine, parameters: Iterable[torch.Tensor]) -> None:
    assert engine.optimizer is not None
    for parameter in parameters:  # engine.zero_grad() would walk every module to find them
        parameter.grad = None
    # The wrappers of stages 0 and 1 may have copies. Those of later stages hold only this engine's own gradients.
    if engine.zero_optimization_stage() < 2 and engine.optimizer is not engine.basic_optimizer:
        engine.optimizer.zero_grad()


def loss_scaling(engine: deepspeed.DeepSpeedEngine) -> Callable[[torch.Tensor], torch.Tensor]:
    """In fp16 at stage 0, DeepSpeed 0.20.3 divides gradients by a loss scale that it never multiplied the loss by."""
    if engine.zero_optimization() or not engine.fp16_enabled():
        return lambda loss: loss
    if engine.scale(torch.ones((), requires_grad=True) * 1) != 1:  # this release applies the scale itself
        return lambda loss: loss
    scaler = loss_scaler(engine)
    return lambda loss: loss * scaler.cur_scale


def run_pipeline(engine: PipelineEngine, count: int, is_training: bool) -> None:
    """Send ``count`` micro-batches through. Their gradients wait for ``step_pipeline``."""
    kind = _WithoutStep if is_training else schedule.InferenceSchedule
    engine._compute_loss = True  # DeepSpeed gives it no first value, so under another name the schedule would fail
    replace(engine, "total_loss", None)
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
