"""Read from autograd's graph how a loss was reduced to one number.

The attributes of the graph's nodes are private to torch. Where one is missing, the term counts as unknown.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

_MEAN = 1
_SUM = 2
#: The nodes through which a term reaches the loss with at most a constant factor.
_LINEAR = ("Add", "Sub", "Neg", "Mul", "Div", "ToCopy", "Clone", "View", "Reshape", "Squeeze", "Alias")
_PROBES = {
    True: torch.zeros((), dtype=torch.float16, device="cpu"),
    False: torch.zeros((), dtype=torch.int8, device="cpu"),
}
#: How far back from a reduction to look for what it reduces.
_DEPTH = 6
#: What a term is divided by on its way to the loss, innermost first. None stands for a value that has a gradient.
_Divisions = tuple[torch.Tensor | float | None, ...]


@dataclass
class Terms:
    """The reductions whose weighted sum is the loss. A sum over one parameter, as in a penalty, is left out."""

    #: For each mean over labels, what it was divided by, and the number of values that it could have counted.
    divisors: list[torch.Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    plain_means: int = 0
    #: For each of those plain means that is over the rows that a mask has selected, their number.
    selections: list[int] = field(default_factory=list)
    sums: int = 0
    #: What sums were divided by, where that is a Python number that could stand for anything.
    numbers: list[float] = field(default_factory=list)
    #: The terms of no known kind, and whether any of them hides its arithmetic, as compiled code does.
    unknown: int = 0
    is_opaque: bool = False


def terms_of(loss: torch.Tensor, samples: Collection[int] = ()) -> Terms:
    """Walk back from the loss to its reductions. A sum that is divided by one of ``samples`` is a plain mean."""
    terms = Terms()
    seen: set[Node] = set()
    waiting: list[tuple[Node | None, _Divisions]] = [(loss.grad_fn, ())]
    while waiting:
        node, divisions = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = _operation(node)
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == _MEAN and hasattr(node, "_saved_total_weight"):
            terms.divisors.append(node._saved_total_weight)
            terms.sizes.append(math.prod(_reduced_shape(node)))
        elif reduction == _MEAN or name == "Mean":
            terms.plain_means += 1
            terms.selections += _selected_rows(node)
        elif reduction == _SUM or name == "Sum":
            _add_sum(terms, node, divisions, samples)
        elif name in _LINEAR:
            if name == "Div":
                divisions = (_divisor_of(node), *divisions)
            waiting += [(source, divisions) for source in _inputs(node)]
        else:
            terms.unknown += 1
            terms.is_opaque |= isinstance(node, BackwardCFunction)
    return terms


def is_product(loss: torch.Tensor) -> bool:
    """Whether the last operation on the loss was a multiplication, which may have turned a mean into a sum."""
    return loss.grad_fn is not None and _operation(loss.grad_fn) == "Mul"


def _add_sum(terms: Terms, node: Node, divisions: _Divisions, samples: Collection[int]) -> None:
    """A sum over a tensor such as ``mask.sum()`` is a mean over labels."""
    shape = _reduced_shape(node)
    elementwise = itertools.takewhile(lambda source: _result_shape(source) == shape, _sources_of(node))
    if any(hasattr(source, "variable") for source in elementwise):  # a penalty
        return
    if not divisions:
        terms.sums += 1
        return
    divisor = divisions[0]
    if isinstance(divisor, torch.Tensor):
        terms.divisors.append(divisor.reshape(()))
        terms.sizes.append(math.prod(shape))
    elif samples and divisor in (*samples, *itertools.accumulate(shape, operator.mul)):
        terms.plain_means += 1
    else:
        terms.unknown += 1
        if divisor is not None:
            terms.numbers.append(divisor)


def _divisor_of(division: Node) -> torch.Tensor | float | None:
    divisor = getattr(division, "_saved_other", None)
    if not isinstance(divisor, torch.Tensor):
        return divisor
    if _was_python_number(divisor):
        return divisor.item()
    return None if divisor.requires_grad else divisor


def _selected_rows(mean: Node) -> list[int]:
    """The rows of ``values[mask]``, if that is what the mean is over."""
    for source in _sources_of(mean):
        name = source.name()
        if name.startswith("MaskedSelect") or (name == "IndexBackward0" and _has_mask(source)):
            rows = _result_shape(source)[:1]
            return list(rows) if _reduced_shape(mean)[:1] == rows else []
    return []


def _has_mask(indexing: Node) -> bool:
    return any(index is not None and index.dtype == torch.bool for index in getattr(indexing, "_saved_indices", ()))


def _sources_of(node: Node) -> Iterator[Node]:
    """The last few operations that led to the node's first input."""
    for _ in range(_DEPTH):
        inputs = _inputs(node)
        if not inputs:
            return
        node = inputs[0]
        yield node


def _result_shape(node: Node) -> tuple[int, ...]:
    results = getattr(node, "_input_metadata", None)
    return tuple(results[0].shape) if results and not results[0].is_nested_tensor else ()


def _reduced_shape(reduction: Node) -> tuple[int, ...]:
    target = getattr(reduction, "_saved_target", None)
    return tuple(getattr(reduction, "_saved_self_sym_sizes", ()) if target is None else target.shape)


def _was_python_number(tensor: torch.Tensor) -> bool:
    """torch wraps a number in a 64-bit tensor which, unlike any other, does not widen what it is combined with."""
    probe = _PROBES[tensor.is_floating_point()]
    return tensor.itemsize == 8 and torch.result_type(probe, tensor) == probe.dtype


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]
