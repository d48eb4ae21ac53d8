"""Watch how a loss is reduced to one number, which MindSpore's graph does not keep."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from typing import Any

import mindspore
from mindspore import Tensor, ops
from mindspore.ops import auto_generate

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
    """Only methods and primitives are wrapped. The compiler would try to follow a wrapper around a function."""
    watchers = {
        inspector.watch_sum: (["sum"], [ops.ReduceSum, auto_generate.SumExt]),
        inspector.watch_mean: (["mean"], [ops.ReduceMean, auto_generate.MeanExt]),
        inspector.watch_product: (["__mul__", "__rmul__"], [ops.Mul]),
        inspector.watch_quotient: (["__truediv__", "__itruediv__", "div"], [ops.Div, ops.RealDiv]),
        inspector.watch_selection: (["__getitem__", "masked_select"], [ops.MaskedSelect]),
    }
    patches = internals.Patches()
    for watcher, (methods, primitives) in watchers.items():
        for method in methods:
            patches.add(Tensor, method, watcher)
        for primitive in primitives:
            patches.add(primitive, "__call__", watcher)
    return patches
