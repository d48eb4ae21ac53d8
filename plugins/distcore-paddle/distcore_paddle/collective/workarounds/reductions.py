"""Watch how a loss is reduced to one number, which Paddle's graph does not keep. Paddle 3.0 to 3.3."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, _C_ops

import distcore
from distcore_paddle.workarounds import require

Operation = Callable[..., Any]


def _nodes(names: str) -> frozenset[str]:
    return frozenset(f"{name}GradNode" for name in names.split())


class _Graph(distcore.GradientGraph):
    tensor_class = Tensor
    sums = _nodes("Sum")
    means = _nodes("Mean MeanAll")
    products = _nodes("Multiply Scale Divide DivScale")
    linear = _nodes("Add AddN Subtract Cast Assign Reshape Squeeze Unsqueeze Flatten")
    non_linear = _nodes("Sqrt Pow ElementwisePow Square Exp Log Log1p Abs Clip Maximum Minimum Relu")
    maskings = _nodes("CrossEntropyWithSoftmax NllLoss Where MaskedFill MaskedSelect GatherNd IndexElementwiseGet")
    stacks = _nodes("Stack Concat")

    def node_of(self, tensor: Tensor) -> Any:
        return None if tensor.stop_gradient else tensor.grad_fn

    def key_of(self, node: Any) -> int:
        return int(node.node_ptr())

    def inputs_of(self, node: Any) -> list[Any]:
        return [source for source in node.next_functions if source is not None]

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def is_mask(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == paddle.bool

    def has_gradient(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient


class _Inspector(distcore.LossInspector):
    def watch_cross_entropy(self, cross_entropy: Operation) -> Operation:
        @functools.wraps(cross_entropy)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            softmax, losses = cross_entropy(*arguments, **keywords)
            self.note_labels(math.prod(losses.shape))
            return softmax, losses

        return watched

    def watch_nll_loss(self, nll_loss: Operation) -> Operation:
        @functools.wraps(nll_loss)
        def watched(*arguments: Any) -> Any:
            loss, total_weight = nll_loss(*arguments)
            if arguments[-1] == "mean" and isinstance(loss, Tensor):
                self.note_fused_mean(loss, total_weight.detach())
            elif arguments[-1] == "sum" and isinstance(loss, Tensor):
                self.note_fused_sum(loss, arguments[0])
            return loss, total_weight

        return watched


@functools.cache
def inspector() -> distcore.LossInspector:
    """It watches for the rest of the process, since a script that calls ``backward`` may make its loss at any time."""
    own = _Inspector(_Graph())
    watchers: dict[Callable[[Operation], Operation], list[tuple[object, str]]] = {
        own.watch_sum: [(_C_ops, "sum"), (Tensor, "sum"), (paddle, "sum")],
        own.watch_mean: [(_C_ops, "mean"), (_C_ops, "mean_all")],
        own.watch_product: [(Tensor, "__mul__"), (Tensor, "__rmul__")],
        own.watch_quotient: [(_C_ops, "divide"), (Tensor, "__truediv__")],
        own.watch_reciprocal: [(Tensor, "__rtruediv__")],
        own.watch_selection: [(_C_ops, "masked_select"), (Tensor, "__getitem__")],
        own.watch_cross_entropy: [(_C_ops, "cross_entropy_with_softmax")],
        own.watch_nll_loss: [(_C_ops, "nll_loss")],
    }
    for watcher, operations in watchers.items():
        for owner, name in operations:
            require(owner, name)
            setattr(owner, name, watcher(getattr(owner, name)))
    return own
