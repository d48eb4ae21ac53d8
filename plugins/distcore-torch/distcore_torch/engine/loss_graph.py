"""Read from autograd's graph how a loss was reduced to one number.

The attributes of the graph's nodes are private to torch. Where one is missing, the term counts as unknown.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.autograd.graph import Node

from distcore_torch.engine import compiled_loss

_MEAN = 1
_SUM = 2
#: The nodes through which a term reaches the loss with at most a constant factor.
_LINEAR = ("Add", "Sub", "Neg", "Mul", "Div", "ToCopy", "Clone", "View", "Reshape", "Squeeze", "Alias")
_PROBES = {
    True: torch.zeros((), dtype=torch.float16, device="cpu"),
    False: torch.zeros((), dtype=torch.int8, device="cpu"),
}
#: How far back from a reduction to look for what it reduces.
_DEPTH = 8
#: Where the model ends, and so the search for what scales a sum.
_LAYERS = ("Addmm", "Mm", "Convolution", "Embedding")
_MASKINGS = ("Index", "MaskedSelect", "MaskedFill", "Where")


@dataclass
class Terms:
    """The reductions whose weighted sum is the loss."""

    #: For each mean over labels, what it was divided by, and the number of values that it could have counted.
    divisors: list[torch.Tensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    plain_means: int = 0
    #: For each of those plain means that is over the rows that a mask has selected, their number.
    selections: list[int] = field(default_factory=list)
    #: The sums, as against the sums over one parameter.
    sums: list[Sum] = field(default_factory=list)
    penalties: int = 0
    #: The terms of compiled code that no tensor divides.
    compiled_sums: list[Sum] = field(default_factory=list)
    #: The length of each stack of losses that has been taken for so many terms.
    stacks: list[int] = field(default_factory=list)
    unknown: int = 0


@dataclass
class Sum:
    """A sum that no tensor divides afterwards."""

    #: The shape of what is added up, and those of the values that led to it.
    shapes: list[tuple[int, ...]]
    #: The Python numbers that it is divided and multiplied by, before or after.
    divisors: list[float] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    #: The tensors without a gradient that its values are multiplied by, such as a mask.
    weights: list[torch.Tensor] = field(default_factory=list)
    #: Whether it may leave out some values in another way, as by an ignored label.
    is_masked: bool = False
    #: Whether its values have been averaged over their first dimension, or scaled by a tensor of one number.
    is_averaged: bool = False
    #: That tensor, if dividing by it was the last thing to be done to them.
    count: torch.Tensor | None = None
    #: For a cross entropy, the total weight of its labels.
    labels: torch.Tensor | None = None


def terms_of(loss: torch.Tensor, samples: int | None = None) -> Terms:
    """Walk back from the loss to its reductions. A stack of as many losses as ``samples`` has one for each."""
    terms = Terms()
    seen: set[Node] = set()
    #: Each node comes with the products and quotients between it and the loss, innermost first.
    waiting: list[tuple[Node | None, tuple[Node, ...]]] = [(loss.grad_fn, ())]
    while waiting:
        node, scalings = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = _operation(node)
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == _MEAN and hasattr(node, "_saved_total_weight"):
            terms.divisors.append(node._saved_total_weight)
            terms.sizes.append(math.prod(_reduced_shape(node)))
        elif name in ("Mean", "Sum") and (losses := _losses_reduced_by(node)):
            is_averaged = name == "Mean" or any(_operation(scaling) == "Div" for scaling in scalings)
            if is_averaged and len(losses) == samples and _reduced_shape(node):
                terms.plain_means += 1
                continue
            terms.stacks.append(len(losses))
            inner = (node, *scalings) if name == "Mean" and len(losses) > 1 else scalings
            waiting += [(source, inner) for source in losses]
        elif reduction == _MEAN or name == "Mean":
            _add_mean(terms, node, scalings, samples)
        elif reduction == _SUM or name == "Sum":
            _add_sum(terms, node, scalings)
        elif name in _LINEAR:
            inner = (node, *scalings) if name in ("Mul", "Div") else scalings
            waiting += [(source, inner) for source in _inputs(node)]
        else:
            outputs = {output for user in seen for source, output in user.next_functions if source is node}
            for output in outputs or {loss.output_nr}:
                _add_opaque(terms, node, output, scalings, samples)
    return terms


def is_product(loss: torch.Tensor) -> bool:
    """Whether the last operation on the loss was a multiplication, which may have turned a mean into a sum."""
    return loss.grad_fn is not None and _operation(loss.grad_fn) == "Mul"


def _add_mean(terms: Terms, node: Node, scalings: Sequence[Node], samples: int | None) -> None:
    """A mean over other dimensions, as in ``losses.sum(0).mean()``, leaves a sum over the samples what it is."""
    source = next(_sources_of(node), node)
    is_of_samples = _operation(source) == "Sum" and _reduced_shape(source)[:1] == (samples,)
    if is_of_samples and samples not in _reduced_shape(node):
        _add_sum(terms, source, scalings)
        return
    terms.plain_means += 1
    terms.selections += _selected_rows(node)


def _add_opaque(terms: Terms, node: Node, output: int, scalings: Sequence[Node], samples: int | None) -> None:
    compiled = compiled_loss.find(node, output)
    if compiled is None:
        terms.unknown += 1
        return
    for term in compiled.terms:
        count, *sizes = compiled.values_in(node, [term.count, *term.sizes])
        divisors = compiled.values_in(node, term.divisors)
        found = Sum([tuple(sizes) or (samples or 0,)], divisors, compiled.values_in(node, term.factors))
        if count is None:
            if _apply_scalings(terms, found, scalings):
                terms.compiled_sums.append(found)
        elif count.numel() > 1 or (sizes and math.prod(sizes) in divisors):
            terms.unknown += 1  # a function of a mean, such as its root
        else:
            terms.divisors.append(count.reshape(()).clone())  # the backward pass may reuse its memory


def _apply_scalings(terms: Terms, found: Sum, scalings: Sequence[Node]) -> bool:
    """Note what follows a sum, and return whether it stays one. Over a tensor such as ``mask.sum()``, it is a mean."""
    for scaling in scalings:
        operand = _operand_of(scaling)
        if isinstance(operand, torch.Tensor) and _operation(scaling) == "Div":
            terms.divisors.append(operand.reshape(()))
            terms.sizes.append(math.prod(found.shapes[0]))
            return False
        if not isinstance(operand, int | float):
            terms.unknown += 1
            return False
        _note_operand(found, scaling, operand)
    return True


def _add_sum(terms: Terms, node: Node, scalings: Sequence[Node]) -> None:
    if any(hasattr(source, "variable") for source in _elementwise_sources_of(node)):
        terms.penalties += 1
        return
    found = Sum([_reduced_shape(node)], is_masked=hasattr(node, "_saved_ignore_index"))
    found.labels = getattr(node, "_saved_total_weight", None) if not _is_recomputed(node) else None
    if not _apply_scalings(terms, found, scalings):
        return
    for source in itertools.takewhile(lambda source: _operation(source) not in _LAYERS, _sources_of(node)):
        name = _operation(source)
        found.shapes.append(_result_shape(source))
        found.is_masked |= name in _MASKINGS
        found.is_averaged |= name == "Mean" and 0 in getattr(source, "_saved_dim", (0,))
        if name in ("Mul", "Div") and not _is_recomputed(source):
            _note_operand(found, source, _operand_of(source))
    if all(found.factors):  # a sum times zero only keeps parameters in the graph
        terms.sums.append(found)


def _note_operand(found: Sum, scaling: Node, operand: torch.Tensor | float | None) -> None:
    is_division = _operation(scaling) == "Div"
    if isinstance(operand, int | float):
        (found.divisors if is_division else found.factors).append(operand)
    elif operand is not None and operand.ndim == 0:
        found.is_averaged = True
        if is_division and len(found.shapes) == 2:
            found.count = operand
    elif operand is not None and not is_division:
        found.weights.append(operand)


def _operand_of(scaling: Node) -> torch.Tensor | float | None:
    """The factor or the divisor; None if it has a gradient."""
    is_on_the_left = _operation(scaling) == "Mul" and scaling.next_functions[0][0] is None
    operand = getattr(scaling, "_saved_self" if is_on_the_left else "_saved_other", None)
    if not isinstance(operand, torch.Tensor):
        return operand
    if _was_python_number(operand):
        return operand.item()
    return None if operand.requires_grad else operand


def _losses_reduced_by(reduction: Node) -> list[Node]:
    """What it reduces, if that is one number or a stack of them, as in ``outputs.loss.mean()``."""
    shape = _reduced_shape(reduction)
    if not shape:
        return _inputs(reduction)
    if len(shape) == 1:
        for source in _elementwise_sources_of(reduction):
            if _operation(source) in ("Stack", "Unsqueeze"):
                return _inputs(source)
    return []


def _elementwise_sources_of(total: Node) -> Iterator[Node]:
    shape = _reduced_shape(total)
    return itertools.takewhile(lambda source: _result_shape(source) == shape, _sources_of(total))


def _selected_rows(mean: Node) -> list[int]:
    """The rows of ``values[mask]``, if that is what the mean is over."""
    for source in _sources_of(mean):
        name = source.name()
        if name.startswith("MaskedSelect") or (name == "IndexBackward0" and _has_mask(source)):
            rows = _result_shape(source)[:1]
            return list(rows) if _reduced_shape(mean)[:1] == rows else []
    return []


def _is_recomputed(node: Node) -> bool:
    """Whether reading what it has saved may run a part of the forward pass again."""
    saved = (getattr(node, "_raw_saved_self", None), getattr(node, "_raw_saved_other", None))
    return any(getattr(value, "unpack_hook", None) for value in (*saved, *getattr(node, "_raw_saved_indices", ())))


def _has_mask(indexing: Node) -> bool:
    if _is_recomputed(indexing):
        return False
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
    """The shape of its values; for a loss over classes, that of its labels."""
    inputs = _inputs(reduction)
    shape = _result_shape(inputs[0]) if inputs else ()
    return shape[:1] + shape[2:] if hasattr(reduction, "_saved_ignore_index") else shape


def _was_python_number(tensor: torch.Tensor) -> bool:
    """torch wraps a number in a 64-bit tensor which, unlike any other, does not widen what it is combined with."""
    probe = _PROBES[tensor.is_floating_point()]
    return tensor.ndim == 0 and tensor.itemsize == 8 and torch.result_type(probe, tensor) == probe.dtype


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]
