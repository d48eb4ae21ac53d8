"""Warnings about ordinary scripts that train, but probably not as their author means."""

from __future__ import annotations

from paddle import Tensor, nn
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.collective.settings import passes_per_step
from distcore_paddle.collective.workarounds import optimizers

PaddleBackend = distcore.Backend[nn.Layer, Optimizer, Tensor]
#: After this many steps, a schedule that has not moved may have been forgotten.
SCHEDULER_CHECK_STEP = 1000


def _splits_batches(backend: PaddleBackend) -> bool:
    plan = backend.strategy.plan
    return plan.layout.size("data") * passes_per_step(plan) > 1


def check_batch_norm(backend: PaddleBackend) -> None:
    if _splits_batches(backend):
        for layer in backend.model.sublayers(include_self=True):
            if layer.training and type(layer).__name__.startswith("BatchNorm"):
                backend.warn_once(
                    f"{type(layer).__name__} normalises each micro-batch by itself, so the result depends on the "
                    "number of ranks and micro-batches; use LayerNorm or GroupNorm if it must not"
                )


def check_scheduler(backend: PaddleBackend) -> None:
    for scheduler in map(optimizers.scheduler_of, backend.optimizers):
        if scheduler is not None and scheduler not in backend.schedulers and scheduler.last_epoch <= 0:
            backend.warn_once(
                f"the optimizer's {type(scheduler).__name__} has not been stepped in {SCHEDULER_CHECK_STEP} steps; "
                "to have the engine step it, return (optimizer, scheduler) from make_optimizer"
            )
