"""One stage of a pipeline, run by torch's schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from distcore import MicroBatch
from distcore_torch.engine.base import Engine

#: Each holds buffers for its activations. These are enough for training, evaluation, and a short batch of each.
_KEPT_SCHEDULES = 4


class Pipeline:
    """A schedule sends tensors of fixed shapes, so there is one for each shape of input.

    The schedule is given placeholders. The first stage looks the real inputs up, and the last gives the loss, so
    that neither the model's arguments nor its result need be plain tensors.
    """

    def __init__(self, engine: Engine, stage: Any) -> None:
        strategy = self._strategy = engine.strategy
        self._model, self._stage = engine.model, stage
        self._losses, self._autocast, self._tensors_in = engine.losses, engine.autocast, engine.tensors_in
        self._group = strategy.native.get_group("pipeline")
        self._is_first, self._is_last = self._group.rank() == 0, self._group.rank() == self._group.size() - 1
        self._schedules: dict[Any, Any] = {}
        self._queue: list[tuple[MicroBatch, tuple[Any, ...]]] = []
        self._is_probing = False
        self._buffers: list[tuple[Any, Any]] = []
        self._layers, stage.forward = stage.forward, self._forward

    def run(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        """One pass. Micro-batches of unlike shapes go through one by one."""
        with self._autocast():
            work = [(micro, self._losses.inputs_for(self._model, micro)) for micro in micro_batches]
        shapes = [tuple((each.shape, each.dtype) for each in self._tensors_in(inputs)) for _, inputs in work]
        if self._everywhere(len(set(shapes)) == 1):
            self._send(work, shapes[0], is_training)
        else:
            for one, shape in zip(work, shapes, strict=True):
                self._send([one], shape, is_training)

    def _everywhere(self, is_true: bool) -> bool:
        """Under FSDP2, each pass is a collective of the data ranks, which must therefore take the same path."""
        is_sharded = self._strategy.plan.parallel.zero_stage > 1
        return bool(self._strategy.all_reduce(float(is_true), "min")) if is_sharded else is_true

    def _send(self, work: list[tuple[MicroBatch, tuple[Any, ...]]], shape: Any, is_training: bool) -> None:
        key, held = (is_training, len(work), shape), []
        schedule = self._schedules.pop(key, None)
        if not self._everywhere(schedule is not None):
            schedule, self._is_probing = self._make_schedule(len(work)), True
            for parameter in self._stage.parameters():  # the probe clears sharded gradients
                held += [] if parameter.grad is None else [(parameter, parameter.grad)]
                parameter.grad = None
        self._schedules = dict([*self._schedules.items(), (key, schedule)][-_KEPT_SCHEDULES:])
        self._queue, placeholder = list(work), torch.zeros(len(work), device=self._strategy.device)
        run = schedule.step if is_training else schedule.eval
        run(*[placeholder] * self._is_first, target=placeholder if self._is_last else None, return_outputs=False)
        for parameter, gradient in held:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _make_schedule(self, count: int) -> Any:
        stages = self._group.size()
        stage = PipelineStage(self._stage, self._group.rank(), stages, self._strategy.device, group=self._group)
        is_1f1b = self._strategy.plan.options.schedule == "1f1b" and count >= stages
        return (Schedule1F1B if is_1f1b else ScheduleGPipe)(stage, count, lambda loss, _: loss, scale_grads=False)

    def _forward(self, *received: Any) -> Any:
        if self._is_probing:
            # A new schedule first learns its shapes from a pass over unset memory, which must leave no trace.
            self._is_probing, (micro, inputs) = False, self._queue[0]
            self._buffers = [(buffer, buffer.clone()) for buffer in self._stage.buffers()]
            micro, received = micro.filler(), tuple(each.clone().zero_() for each in received)
        else:
            micro, inputs = self._queue.pop(0)
            while self._buffers:
                buffer, value = self._buffers.pop()
                buffer.copy_(value)
        with self._autocast():
            output = self._layers(*(inputs if self._is_first else received))
            return self._losses.of_output(self._model, output, micro) if self._is_last else output
