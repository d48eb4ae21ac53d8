"""Watch how a loss is reduced to one number, which MindSpore's graph does not keep."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import Tensor, mint, ops
from mindspore.ops import auto_generate
from mindspore.ops.auto_generate import pyboost_inner_prim

import distcore
from distcore_mindspore.runtime import internals

_CONSTANTS = ("OnesLike", "ZerosLike")
_MOST_NODES_OF_A_MASK = 12


class Graph(distcore.GradientGraph):
    tensor_class = Tensor
    sums = frozenset({"ReduceSum", "SumExt"})
    means = frozenset({"ReduceMean", "MeanExt"})
    products = frozenset({"Mul", "Muls", "Div", "Divs", "RealDiv", "InplaceMuls", "InplaceDiv", "InplaceDivs"})
    linear = frozenset(
        {"Add", "AddExt", "AddN", "AddScalar", "InplaceAddExt", "Sub", "SubExt", "SubScalar", "Neg"}
        | {"Cast", "Contiguous", "Identity", "Reshape", "Squeeze", "View"}
    )
    non_linear = frozenset({"Sqrt", "Pow", "PowTensorScalar", "Square", "Exp", "Log", "Abs", "Maximum", "Minimum"})
    maskings = frozenset({"MaskedFill", "MaskedSelect", "Select", "GatherNd", "Index", "NLLLoss"})
    stacks = frozenset({"Stack", "StackExt", "Concat"})

    def node_of(self, tensor: Tensor) -> Any:
        return internals.gradient_node(tensor)

    def key_of(self, node: Any) -> int:
        return internals.node_number(node)

    def inputs_of(self, node: Any) -> list[Any]:
        return [source for source, _ in node.next_functions if source is not None]

    def has_gradient(self, tensor: Tensor) -> bool:
        """MindSpore's graph also holds what passes no gradient, such as a comparison."""
        waiting = [self.node_of(tensor)]
        for _ in range(_MOST_NODES_OF_A_MASK):
            if not waiting:
                return False
            node = waiting.pop()
            if node is not None and internals.has_float_result(node) and not node.name().startswith(_CONSTANTS):
                if node.is_leaf():
                    return True
                waiting += self.inputs_of(node)
        return bool(waiting)

    def detach(self, tensor: Tensor) -> Tensor:
        """The graph is freed with the pass, whoever holds its tensors."""
        return tensor

    def is_mask(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == mindspore.bool_


def watching(inspector: distcore.LossInspector) -> internals.Patches:
    """The compiler runs none of these wrappers."""
    watchers = {
        inspector.watch_sum: (["sum"], [ops.ReduceSum, auto_generate.SumExt]),
        inspector.watch_mean: (["mean"], [ops.ReduceMean, auto_generate.MeanExt]),
        inspector.watch_product: (["__mul__", "__rmul__"], [ops.Mul]),
        inspector.watch_quotient: (["__truediv__", "__itruediv__", "div"], [ops.Div, ops.RealDiv]),
        inspector.watch_reciprocal: (["__rtruediv__"], []),
        inspector.watch_selection: (["__getitem__", "masked_select"], [ops.MaskedSelect]),
    }
    patches = internals.Patches()
    for watcher, (methods, primitives) in watchers.items():
        for method in methods:
            patches.add(Tensor, method, watcher)
        for primitive in primitives:
            patches.add(primitive, "__call__", watcher)
    patches.add(mint, "div", inspector.watch_quotient)
    patches.add(mint, "mul", inspector.watch_product)
    patches.add(ops.BCEWithLogitsLoss, "__call__", _reduce_apart)
    fused = (ops.BinaryCrossEntropy, ops.KLDivLoss, ops.SmoothL1Loss, ops.NLLLoss)
    for primitive in (*fused, auto_generate.NLLLoss2d, type(pyboost_inner_prim.nllloss_impl)):
        patches.add(primitive, "__call__", functools.partial(_watch_fused_loss, inspector))
    return patches


def _reduce_apart(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The backward pass of BCEWithLogitsLoss's own mean goes on dividing by the size of the first batch that it saw."""
    unreduced = ops.BCEWithLogitsLoss("none")
    methods = {ops.BCEWithLogitsLoss(name).reduction: name for name in ("mean", "sum")}

    def reduced(primitive: Any, *arguments: Any, **keywords: Any) -> Tensor:
        losses = call(unreduced, *arguments, **keywords)
        method = methods.get(primitive.reduction)
        return getattr(losses, method)() if method else losses

    return reduced


def _watch_fused_loss(inspector: distcore.LossInspector, call: Callable[..., Any]) -> Callable[..., Any]:
    """Its reduction is an argument or an attribute. A loss over labels also returns their total weight."""
    names = {ops.NLLLoss(name).reduction: name for name in ("mean", "sum")}

    def watched(primitive: object, source: Tensor, *arguments: Any, **keywords: Any) -> Any:
        result = call(primitive, source, *arguments, **keywords)
        given = next((value for value in arguments if isinstance(value, str)), getattr(primitive, "reduction", None))
        reduction = names.get(given, given)
        loss, total_weight = result if isinstance(result, tuple) else (result, None)
        if reduction == "sum":
            inspector.note_fused_sum(loss, source)
        elif reduction == "mean" and total_weight is not None:
            inspector.note_fused_mean(loss, total_weight)
        return result

    return watched
