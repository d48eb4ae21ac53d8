"""Read from autograd's graph how a loss was reduced to one number.

The attributes of the graph's nodes are private to torch. Where one is missing, the term counts as unknown.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch.autograd.graph import Node

_MEAN = 1
_SUM = 2
#: The nodes through which a term reaches the loss with at most a constant factor.
_LINEAR = ("Add", "Sub", "Neg", "Mul", "Div", "ToCopy", "Clone", "View", "Reshape", "Squeeze", "Alias")
_PROBES = {
    True: torch.zeros((), dtype=torch.float16, device="cpu"),
    False: torch.zeros((), dtype=torch.int8, device="cpu"),
}


@dataclass
class Terms:
    """The reductions whose weighted sum is the loss."""

    #: For each mean over labels, what it was divided by, and the number of values that it could have counted.
    divisors: list[torch.Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    plain_means: int = 0
    sums: int = 0
    unknown: int = 0


def terms_of(loss: torch.Tensor, samples: int | None = None) -> Terms:
    """Walk back from the loss to its reductions. A sum that is divided by ``samples`` is a plain mean."""
    terms = Terms()
    seen: set[Node] = set()
    waiting: list[Node | None] = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = _operation(node)
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == _MEAN and hasattr(node, "_saved_total_weight"):
            terms.divisors.append(node._saved_total_weight)
            terms.sizes.append(_size_of(node))
        elif reduction == _MEAN or name == "Mean":
            terms.plain_means += 1
        elif _is_sum(node):
            terms.sums += 1
        elif name == "Div" and (summed := _sum_before(node)) is not None:
            _add_quotient(terms, node, summed, samples)
        elif name in _LINEAR:
            waiting += _inputs(node)
        else:
            terms.unknown += 1
    return terms


def is_product(loss: torch.Tensor) -> bool:
    """Whether the last operation on the loss was a multiplication, which may have turned a mean into a sum."""
    return loss.grad_fn is not None and _operation(loss.grad_fn) == "Mul"


def _add_quotient(terms: Terms, division: Node, summed: Node, samples: int | None) -> None:
    """A sum over a tensor such as ``mask.sum()`` is a mean over labels. A Python number could stand for anything."""
    divisor = getattr(division, "_saved_other", None)
    if isinstance(divisor, torch.Tensor) and _was_python_number(divisor):
        divisor = divisor.item()
    if isinstance(divisor, torch.Tensor) and not divisor.requires_grad:
        terms.divisors.append(divisor.reshape(()))
        terms.sizes.append(_size_of(summed))
    elif isinstance(divisor, int | float) and divisor == samples:
        terms.plain_means += 1
    else:
        terms.unknown += 1


def _size_of(node: Node) -> int:
    target = getattr(node, "_saved_target", None)
    return math.prod(getattr(node, "_saved_self_sym_sizes", ())) if target is None else target.numel()


def _was_python_number(tensor: torch.Tensor) -> bool:
    """torch wraps a number in a 64-bit tensor which, unlike any other, does not widen what it is combined with."""
    probe = _PROBES[tensor.is_floating_point()]
    return tensor.itemsize == 8 and torch.result_type(probe, tensor) == probe.dtype


def _sum_before(division: Node) -> Node | None:
    node = division.next_functions[0][0]
    while node is not None and _operation(node) in _LINEAR and len(_inputs(node)) == 1:
        (node,) = _inputs(node)
    return node if node is not None and _is_sum(node) else None


def _is_sum(node: Node) -> bool:
    return _operation(node) == "Sum" or getattr(node, "_saved_reduction", None) == _SUM


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]
