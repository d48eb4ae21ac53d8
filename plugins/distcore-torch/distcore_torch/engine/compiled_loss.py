"""Read how compiled code has reduced a loss, from the first operations of its backward graph.

To autograd, a compiled function is one node. Its backward graph starts from the loss's gradient, divides that by
whatever the loss was divided by, and then spreads it over the values that were added up.

All of this is private to torch. Where a part is missing, nothing is known of the loss.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

_SCALINGS = ("mul", "div", "neg", "convert_element_type", "_to_copy")
#: Where a compiler leaves these whole, their fifth argument is the reduction, and their last the labels' weight.
_LABEL_LOSSES = ("nll_loss_backward", "nll_loss2d_backward")
_MEAN = 1
#: The operations that begin the backward pass of a sum, and of a cross entropy.
_SPREADINGS = ("expand", "where", *_LABEL_LOSSES)
#: How far from there to look for a division.
_DEPTH = 6


@dataclass
class Term:
    """One sum in a loss, and what scales it."""

    #: The sizes of what it adds up, which may be symbolic; empty for a cross entropy.
    sizes: list[fx.Node | int] = field(default_factory=list)
    #: The tensor that it is divided by, such as the number of its labels.
    count: fx.Node | None = None
    #: The numbers that it is divided and multiplied by, which may be symbolic too.
    divisors: list[fx.Node | float] = field(default_factory=list)
    factors: list[fx.Node | float] = field(default_factory=list)


class _UnclearError(Exception):
    """The loss is not a weighted sum of terms, or hides their weights."""


class CompiledLoss:
    """The terms of one output of a compiled function. ``terms`` is empty where they are not known."""

    def __init__(self, function: Any, output: int) -> None:
        try:
            backward = function._lazy_backward_info
            graph = (backward.bw_module if hasattr(backward, "bw_module") else backward.bw_module_fn()).graph
            self._inputs: list[fx.Node] = graph.find_nodes(op="placeholder")
            self._numbers = self._inputs[: function.num_symints_saved_for_bw]
            self.terms = list(self._terms_from(self._gradient_of(output, function.metadata), []))
        except (AttributeError, _UnclearError):
            self.terms = []

    def values_in(self, call: Any, wanted: list[Any]) -> list[Any]:
        """What some of the graph's nodes are in one call. ``call`` is its node in autograd's graph."""
        if not any(isinstance(value, fx.Node) for value in wanted):
            return list(wanted)
        saved = dict(zip(self._inputs, (*call.symints, *call.saved_tensors), strict=False))

        def value_of(node: fx.Node) -> Any:
            if node in saved:
                return saved[node]
            assert callable(node.target)
            arguments, keywords = fx.map_arg((node.args, node.kwargs), value_of)
            return node.target(*arguments, **keywords)

        return list(fx.map_arg(wanted, value_of))

    def _gradient_of(self, output: int, metadata: Any) -> fx.Node:
        gradients = [node for node in self._inputs if node.name.startswith("tangents")]
        outputs = [getattr(found.output, "idx", None) for found in metadata.traced_tangents_descs]
        index = output - metadata.num_mutated_inp_runtime_indices
        if index not in outputs or len(gradients) != len(outputs):  # a subclass of Tensor may have several
            raise _UnclearError
        return gradients[outputs.index(index)]

    def _terms_from(self, gradient: fx.Node, scalings: list[fx.Node]) -> Iterator[Term]:
        for user in gradient.users:
            operation = _operation(user)
            is_divided = operation == "div" and user.args[0] is gradient
            operands = [node for node in user.all_input_nodes if node is not gradient]
            if is_divided or (operation in _SCALINGS and all(map(self._is_number, operands))):
                yield from self._terms_from(user, [*scalings, user])
            elif operation in _SPREADINGS or _applies_class_weights(user):
                yield self._term(user, scalings)
            else:  # as in mse_loss, where the gradient meets a saved tensor that already holds any division
                raise _UnclearError

    def _term(self, spreading: fx.Node, scalings: list[fx.Node]) -> Term:
        term = Term()
        if _operation(spreading) == "expand":
            term.sizes = list(spreading.args[1])  # type: ignore[arg-type]
        elif _operation(spreading) in _LABEL_LOSSES and spreading.args[4] == _MEAN:
            term.count = spreading.all_input_nodes[-1]
        for node in (*scalings, *_later_operations(spreading)):
            is_division = _operation(node) == "div"
            operand = node.args[1] if is_division or _operation(node) == "mul" else None
            if isinstance(operand, int | float) or (isinstance(operand, fx.Node) and self._is_number(operand)):
                (term.divisors if is_division else term.factors).append(operand)
            elif is_division and isinstance(operand, fx.Node) and node in scalings and term.count is None:
                term.count = operand
            elif is_division and (node in scalings or term.count is None):
                raise _UnclearError
        may_be_mean = bool(term.divisors) or _operation(spreading) == "mul"
        if may_be_mean and not (term.sizes or term.count):  # and nothing tells what it would be a mean of
            raise _UnclearError
        return term

    def _is_number(self, node: fx.Node) -> bool:
        """Whether it is a symbolic number, as against a tensor."""
        if node.op == "placeholder":
            return node in self._numbers
        is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
        return is_arithmetic and all(map(self._is_number, node.all_input_nodes))


def find(call: Any, output: int) -> CompiledLoss | None:
    """Describe an output of one number, given the call's node in autograd's graph. None if nothing is known."""
    function = getattr(call, "_forward_cls", None)
    if not hasattr(function, "_lazy_backward_info"):
        return None
    loss = _read_once(function, output)
    if not loss.terms:
        return None
    # Under checkpointing, reading what it has saved would run the function again.
    is_recomputed = any(getattr(saved, "unpack_hook", None) for saved in call._raw_saved_tensors)
    return None if is_recomputed else loss


_read_once = functools.lru_cache(maxsize=64)(CompiledLoss)


def _applies_class_weights(node: fx.Node) -> bool:
    """A cross entropy does that before it leaves out the ignored labels."""
    return _operation(node) == "mul" and list(map(_operation, node.users)) == ["where"]


def _later_operations(node: fx.Node) -> Iterator[fx.Node]:
    for _ in range(_DEPTH):
        if not node.users:
            return
        node = next(iter(node.users))
        yield node


def _operation(node: fx.Node) -> str:
    """Such as ``div``, for ``aten.div.Tensor``."""
    return getattr(node.target, "__name__", "").partition(".")[0]
