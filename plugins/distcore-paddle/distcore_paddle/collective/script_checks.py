"""Warnings about ordinary scripts that train, but probably not as their author means."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.collective.settings import passes_per_step
from distcore_paddle.collective.workarounds import optimizers

PaddleEngine = distcore.Engine[nn.Layer, Optimizer, Tensor]
#: The label that Paddle's cross entropy ignores by default.
_IGNORE_INDEX = -100
#: After this many steps, a schedule that has not moved may have been forgotten.
SCHEDULER_CHECK_STEP = 1000


def _splits_batches(engine: PaddleEngine) -> bool:
    plan = engine.strategy.plan
    return plan.layout.size("data") * passes_per_step(plan) > 1


def check_modes(engine: PaddleEngine) -> None:
    layers = engine.model.sublayers(include_self=True)
    modes = {layer.training for layer in layers if layer.parameters(include_sublayers=False)}
    if modes == {False}:
        engine.warn_once("the model is being trained in eval mode, which turns dropout off; call model.train()")
    elif _splits_batches(engine):
        for layer in layers:
            if layer.training and type(layer).__name__.startswith("BatchNorm"):
                engine.warn_once(
                    f"{type(layer).__name__} normalises each micro-batch by itself, so the result depends on the "
                    "number of ranks and micro-batches; use LayerNorm or GroupNorm if it must not"
                )


def is_mean_over_padding(engine: PaddleEngine, micro: distcore.MicroBatch, loss: object) -> bool:
    if not (engine.is_tensor(loss) and _splits_batches(engine)):
        return False
    labels = [each for each in engine.tensors_in(micro.values) if each.dtype in (paddle.int32, paddle.int64)]
    return any(bool((each == _IGNORE_INDEX).any()) for each in labels)


def report_padding(engine: PaddleEngine, has_seen: bool) -> None:
    """This is a collective, because the main rank warns, and in a pipeline that rank does not see the loss."""
    if engine.sum_over_ranks([has_seen])[0]:
        engine.warn_once(
            f"the batch has ignored labels ({_IGNORE_INDEX}) and the loss function returns a mean, so micro-batches "
            "are weighted by their samples and not by their tokens; return (summed loss, number of tokens)"
        )


def check_scheduler(engine: PaddleEngine) -> None:
    scheduler = optimizers.scheduler_of(engine.optimizer) if engine.optimizer else None
    if engine.scheduler is None and scheduler is not None and scheduler.last_epoch <= 0:
        engine.warn_once(
            f"the optimizer's {type(scheduler).__name__} has not been stepped in {engine.steps} steps; "
            "to have the engine step it, return (optimizer, scheduler) from make_optimizer"
        )
