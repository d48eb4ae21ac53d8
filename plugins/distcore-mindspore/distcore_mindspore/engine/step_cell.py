"""The cell that ``prepare()`` returns.

The sharded modes and ``mindspore.Model`` need a whole step that MindSpore can compile, which the Engine's is not. So
this is one of MindSpore's own training cells, with the Engine's update wherever that can be used.
"""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import mindspore
from mindspore import Parameter, Tensor, amp, nn, ops

import distcore
from distcore_mindspore.engine import precision
from distcore_mindspore.engine.update import Gradients, absolute_sum, apply_update, global_norm, global_norm_as_float
from distcore_mindspore.keywords import SHARDED, parallel_mode, passes_per_step
from distcore_mindspore.runtime import device, internals


def build_step(strategy: distcore.Strategy, model: nn.Cell, optimizer: nn.Cell) -> nn.TrainOneStepCell:
    plan = strategy.plan
    passes = passes_per_step(plan)
    is_sharded = parallel_mode(plan) in SHARDED
    precision.require_master_weights(optimizer.parameters, plan.precision)
    if plan.parallel.pipeline_stage > 1:
        model = nn.PipelineCell(model, passes)
    elif passes > 1 and is_sharded:
        model = nn.GradAccumulationCell(model, passes)
    model = precision.in_precision(model, plan.precision)

    step: nn.TrainOneStepCell
    if is_sharded or plan.precision == "fp16":
        scaling = amp.DynamicLossScaleManager() if plan.precision == "fp16" else None
        step = amp.build_train_network(model, optimizer, loss_scale_manager=scaling)
        if plan.gradient_clipping is not None:
            step.optimizer = Clipping(optimizer, plan.gradient_clipping)
    else:
        step = ReplicatedStep(strategy, model, optimizer)
    step.set_train()
    return step


class ReplicatedStep(nn.TrainOneStepCell):
    """A training step that accumulates gradients.

    It runs the micro-batches itself, since outside the sharded modes GradAccumulationCell's gradients are zero.
    """

    def __init__(self, strategy: distcore.Strategy, network: nn.Cell, optimizer: nn.Cell) -> None:
        super().__init__(network, optimizer)
        self.passes = passes_per_step(strategy.plan)
        self.max_norm = strategy.plan.gradient_clipping
        self.differentiate = mindspore.value_and_grad(network, None, self.weights)
        self.map_pairs = ops.HyperMap()
        self.gradient_size = Parameter(Tensor(0.0, mindspore.float32), "distcore_gradient_size", requires_grad=False)
        #: Whether ``construct`` is running as ordinary Python, which can measure the gradients faster.
        self.is_eager = False
        self._updates = distcore.UpdateLog(strategy)
        self._steps = 0

    def __call__(self, *inputs: object, **keywords: object) -> object:
        """Report a skipped update, which compiled code cannot do."""
        self.is_eager = not device.is_graph_mode() and not internals.is_jitted(self.construct)
        try:
            loss = super().__call__(*inputs, **keywords)
        finally:
            self.is_eager = False
        self._steps += 1
        self._updates.add(self._steps, float(self.gradient_size))
        return loss

    def construct(self, *inputs: Tensor) -> Tensor:
        loss, gradients = self.differentiate(*inputs) if self.passes == 1 else self.accumulate(inputs)
        gradients = self.grad_reducer(gradients)
        if self.use_graceful_exit:
            gradients = self.graceful_exit.exit_by_request(gradients, self.init_param, self.exit_param)
        size: Tensor | float
        if self.is_eager:
            size = global_norm_as_float(gradients) / self.passes
        else:
            size = absolute_sum(gradients) if self.max_norm is None else global_norm(gradients) / self.passes
        ops.assign(self.gradient_size, size)
        apply_update(self.optimizer, gradients, 1 / self.passes, size, self.max_norm)
        return loss

    def accumulate(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Gradients]:
        """The mean of the micro-batches' losses, and the sum of their gradients."""
        if inputs[0].shape[0] % self.passes != 0:
            raise ValueError(f"a batch of {inputs[0].shape[0]} does not split into {self.passes} micro-batches")
        size = inputs[0].shape[0] // self.passes
        loss, gradients = self.differentiate(*[tensor[:size] for tensor in inputs])
        for index in range(1, self.passes):
            part, more = self.differentiate(*[tensor[index * size : (index + 1) * size] for tensor in inputs])
            loss = loss + part
            gradients = self.map_pairs(ops.add, gradients, more)
        return loss / self.passes, gradients


class Clipping(nn.Cell):
    """Wraps the optimizer, since every training cell calls that last: after reducing, accumulating and unscaling."""

    def __init__(self, optimizer: nn.Cell, norm: float) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.norm = norm

    def construct(self, gradients: Gradients) -> object:
        return self.optimizer(ops.clip_by_global_norm(gradients, self.norm))
