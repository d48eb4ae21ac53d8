"""The cell that ``prepare()`` gives.

MindSpore must be able to compile a whole update, for the sharded modes and for ``Model``. The Engine's step cannot be
compiled, so this one is put together from MindSpore's own training cells.
"""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import mindspore
from mindspore import Tensor, amp, nn, ops

import distcore
from distcore_mindspore.engine.precision import in_precision
from distcore_mindspore.keywords import SHARDED, parallel_mode, passes_per_step


def build_step(plan: distcore.Plan, model: nn.Cell, optimizer: nn.Cell) -> nn.TrainOneStepCell:
    passes, is_sharded = passes_per_step(plan), parallel_mode(plan) in SHARDED
    if plan.parallel.pipeline_stage > 1:
        model = nn.PipelineCell(model, passes)
    elif passes > 1 and is_sharded:
        model = nn.GradAccumulationCell(model, passes)
    model = in_precision(model, plan.precision)

    step: nn.TrainOneStepCell
    if passes > 1 and not is_sharded:
        step = AccumulatingStep(model, optimizer, passes)
    else:
        scaling = amp.DynamicLossScaleManager() if plan.precision == "fp16" else None
        step = amp.build_train_network(model, optimizer, loss_scale_manager=scaling)
    if plan.gradient_clipping is not None:
        step.optimizer = Clipping(optimizer, plan.gradient_clipping)
    step.set_train()
    return step


class AccumulatingStep(nn.TrainOneStepCell):
    """MindSpore's GradAccumulationCell needs the sharding compiler: in any other mode, its gradients are zero."""

    def __init__(self, network: nn.Cell, optimizer: nn.Cell, passes: int) -> None:
        super().__init__(network, optimizer)
        self.passes = passes
        self.differentiate = mindspore.value_and_grad(network, None, self.weights)
        self.map_pairs = ops.HyperMap()

    def construct(self, *inputs: Tensor) -> Tensor:
        if inputs[0].shape[0] % self.passes != 0:
            raise ValueError(f"a batch of {inputs[0].shape[0]} does not split into {self.passes} micro-batches")
        size = inputs[0].shape[0] // self.passes
        loss, gradients = self.differentiate(*[each[:size] for each in inputs])
        for index in range(1, self.passes):
            part, more = self.differentiate(*[each[index * size : (index + 1) * size] for each in inputs])
            loss, gradients = loss + part, self.map_pairs(ops.add, gradients, more)
        gradients = self.grad_reducer(tuple([gradient / self.passes for gradient in gradients]))
        return ops.depend(loss / self.passes, self.optimizer(gradients))  # type: ignore[no-any-return]


class Clipping(nn.Cell):
    """Wraps the optimizer, since every training cell calls that last: after reducing, accumulating and unscaling."""

    def __init__(self, optimizer: nn.Cell, norm: float) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.norm = norm

    def construct(self, gradients: tuple[Tensor, ...]) -> object:
        return self.optimizer(ops.clip_by_global_norm(gradients, self.norm))
