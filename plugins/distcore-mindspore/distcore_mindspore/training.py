"""The cell that makes one update."""

from __future__ import annotations

from typing import Any

import mindspore
from mindspore import amp, nn, ops

import distcore
from distcore_mindspore.keywords import SHARDED, passes_per_step

_HALF_TYPES = {"bf16": mindspore.bfloat16, "fp16": mindspore.float16}


def build_step(plan: distcore.Plan, model: Any, optimizer: Any) -> Any:
    passes = passes_per_step(plan)
    if plan.parallel.pipeline_stage > 1:
        model = nn.PipelineCell(model, passes)
    elif passes > 1 and plan.strategy in SHARDED:
        model = nn.GradAccumulationCell(model, passes)
    if plan.precision != "fp32":
        model = amp.auto_mixed_precision(model, "auto", _HALF_TYPES[plan.precision])

    if passes > 1 and plan.strategy not in SHARDED:
        step = AccumulatingStep(model, optimizer, passes)
    else:
        scaling = amp.DynamicLossScaleManager() if plan.precision == "fp16" else None
        step = amp.build_train_network(model, optimizer, loss_scale_manager=scaling)
    if plan.gradient_clipping is not None:
        step.optimizer = Clipping(optimizer, plan.gradient_clipping)
    return step.set_train()


class AccumulatingStep(nn.TrainOneStepCell):  # type: ignore[misc]
    """MindSpore's own accumulation is done by the sharding compiler, and in any other mode updates with zeros."""

    def __init__(self, network: Any, optimizer: Any, passes: int) -> None:
        super().__init__(network, optimizer)
        self.passes = passes
        self.differentiate = mindspore.value_and_grad(network, None, self.weights)
        self.each = ops.HyperMap()

    def construct(self, *inputs: Any) -> Any:
        if inputs[0].shape[0] % self.passes != 0:
            raise ValueError(f"a batch of {inputs[0].shape[0]} does not split into {self.passes} micro-batches")
        size = inputs[0].shape[0] // self.passes
        loss, gradients = self.differentiate(*[each[:size] for each in inputs])
        for index in range(1, self.passes):
            part, more = self.differentiate(*[each[index * size : (index + 1) * size] for each in inputs])
            loss, gradients = loss + part, self.each(ops.add, gradients, more)
        gradients = self.grad_reducer(tuple([gradient / self.passes for gradient in gradients]))
        return ops.depend(loss / self.passes, self.optimizer(gradients))


class Clipping(nn.Cell):  # type: ignore[misc]
    """Stands in for the optimizer, which every kind of step calls last: after reducing, accumulating and unscaling."""

    def __init__(self, optimizer: Any, norm: float) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.norm = norm

    def construct(self, gradients: Any) -> Any:
        return self.optimizer(ops.clip_by_global_norm(gradients, self.norm))
