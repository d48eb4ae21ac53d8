"""Note the operands of the operations that may be a loss's last, as the loss function runs."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distcore.training.reductions.graph import GradientGraph

Operation = Callable[..., Any]
Kind = Literal["sum", "mean", "product", "quotient"]
#: A model may run any number of operations, and only the last few matter.
_MOST_RESULTS = 256
_MOST_FACTORS = 32
_NUMBERS = (int, float)


@dataclass(eq=False)
class Note:
    """One operation."""

    kind: Kind
    #: The key of its node in the graph, if it has one.
    node: Hashable
    #: Its result, if that is one number.
    value: Any = None
    #: The shape of what a sum or a mean has reduced.
    shape: tuple[int, ...] = ()
    #: For a mean of sums, the shape of what those have reduced.
    summed_shape: tuple[int, ...] = ()
    #: The factor or divisor: a number or a tensor. It is None where that has a gradient.
    operand: Any = None
    #: For a mean over labels, their number or total weight, perhaps as a tensor.
    count: Any = None
    #: For a quotient of one number, the two results before it, which are often its operands.
    earlier: tuple[Note, ...] = ()

    # Nothing is read from the device until a loss is inspected.

    @functools.cached_property
    def labels(self) -> float | None:
        """What the result is a mean over, where that is not its samples."""
        if self.count is not None:
            return number_in(self.count)
        if self.kind != "quotient" or self.value is None or self.operand is None:
            return None
        divisor = number_in(self.operand)
        if _is_number(self.operand):  # such as ``int(mask.sum())``
            follows_two_sums = [note.kind for note in self.earlier] == ["sum", "sum"]
            return divisor if follows_two_sums and number_in(self.earlier[-1].value) == divisor else None
        if self.is_by_mean:
            return divisor * math.prod(self.earlier[-1].shape)
        if divisor == 1 and len(self.earlier) == 2 and not any(number_in(note.value) for note in self.earlier):
            return 0.0  # a count of no labels is often raised to 1, to avoid a NaN
        return divisor

    @property
    def is_by_mean(self) -> bool:
        """Whether the divisor is itself a mean, as in ``(losses * mask).mean() / mask.mean()``."""
        if not self.earlier or self.earlier[-1].kind != "mean" or self.operand is None or _is_number(self.operand):
            return False
        return number_in(self.earlier[-1].value) == number_in(self.operand)


class _Fractions(NamedTuple):
    """The last values that were divided by a tensor of one number, or a product of those. Their sum is a mean."""

    values: Any
    divisor: Any


class Watcher:
    """Each ``watch_`` method wraps one of the framework's operations, which the backend then puts in its place."""

    def __init__(self, graph: GradientGraph) -> None:
        self.graph = graph
        #: The operations that gave one number, and the other products and quotients.
        self.results: deque[Note] = deque(maxlen=_MOST_RESULTS)
        self.factors: deque[Note] = deque(maxlen=_MOST_FACTORS)
        self._label_counts: deque[int] = deque(maxlen=_MOST_FACTORS)
        self._fractions: _Fractions | None = None
        #: The last sum over some dimensions, and the shape of what it has reduced.
        self._partial_sum: tuple[Any, tuple[int, ...]] | None = None

    def forget(self) -> None:
        """Begin another loss."""
        self.results.clear()
        self.factors.clear()
        self._label_counts.clear()
        self._fractions = None
        self._partial_sum = None

    def watch_sum(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_sum)

    def watch_mean(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_mean)

    def watch_product(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_product)

    def watch_quotient(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_quotient)

    def watch_reciprocal(self, operation: Operation) -> Operation:
        """For ``__rtruediv__``, whose first operand is the divisor."""
        return self._watch(operation, lambda result, divisor, *_: self._note_quotient(result, None, divisor))

    def watch_selection(self, operation: Operation) -> Operation:
        """For indexing and the like, where the last argument may be a mask."""

        @functools.wraps(operation)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = operation(*arguments, **keywords)
            index = arguments[-1]
            if self.graph.is_mask(index[0] if isinstance(index, tuple) and index else index):
                self._label_counts.extend(_shape_of(result)[:1])
            return result

        return watched

    def note_labels(self, count: int) -> None:
        """A loss has been computed for each of so many labels."""
        self._label_counts.append(count)

    def note_fused_mean(self, result: Any, count: Any) -> None:
        """One operation has computed losses and divided their sum by the tensor ``count``."""
        self._add("mean", result).count = count

    def note_fused_sum(self, result: Any, source: Any) -> None:
        """One operation has computed a loss for each value of ``source``, and added them up."""
        self._note_sum(result, source)

    def _watch(self, operation: Operation, note: Callable[..., None]) -> Operation:
        tensor_class = self.graph.tensor_class

        @functools.wraps(operation)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = operation(*arguments, **keywords)
            if isinstance(result, tensor_class):
                given = (*arguments, *keywords.values())
                note(result, *[value for value in given if isinstance(value, (tensor_class, int, float))])
            return result

        return watched

    def _add(self, kind: Kind, result: Any) -> Note:
        node = self.graph.node_of(result)
        note = Note(kind, None if node is None else self.graph.key_of(node))
        if _is_one_number(result):
            note.value = self.graph.detach(result)
            self.results.append(note)
        elif node is not None:
            self.factors.append(note)
        return note

    def _note_sum(self, result: Any, source: Any = None, *_: object) -> None:
        if _is_one_number(result):
            note = self._add("sum", result)
            note.shape = _shape_of(source)
            if self._fractions and self._fractions.values is source:
                note.count = self._fractions.divisor
        else:
            self._partial_sum = result, _shape_of(source)

    def _note_mean(self, result: Any, source: Any = None, *_: object) -> None:
        """A mean is over labels if it has as many values as a mask has picked, or as a loss had labels."""
        if _is_one_number(result):
            note = self._add("mean", result)
            note.shape = _shape_of(source)
            if self._partial_sum and self._partial_sum[0] is source:
                note.summed_shape = self._partial_sum[1]
            sizes = (note.shape[0], math.prod(note.shape)) if note.shape else ()
            note.count = next((size for size in sizes if size in self._label_counts), None)

    def _note_product(self, result: Any, *factors: Any) -> None:
        fractions = self._fractions
        if fractions and any(factor is fractions.values for factor in factors):
            self._fractions = _Fractions(result, fractions.divisor)
        if self.graph.node_of(result) is not None:
            constants = [factor for factor in factors if _is_number(factor) or not self.graph.has_gradient(factor)]
            self._add("product", result).operand = constants[0] if constants else None

    def _note_quotient(self, result: Any, dividend: Any = None, divisor: Any = None, *_: object) -> None:
        last_two = [self.results[place] for place in range(-min(len(self.results), 2), 0)]
        note = self._add("quotient", result)
        if note.value is not None:
            note.earlier = tuple(Note(last.kind, last.node, last.value, last.shape) for last in last_two)
        if _is_number(divisor):
            note.operand = divisor
        elif divisor is not None and _is_one_number(divisor) and not self.graph.has_gradient(divisor):
            note.operand = self.graph.detach(divisor)
            if note.value is None:
                self._fractions = _Fractions(result, note.operand)


def number_in(value: Any) -> float:
    """A number, or the only element of a tensor."""
    return float(value if _is_number(value) else value.item())


def _is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def _is_one_number(tensor: object) -> bool:
    return math.prod(_shape_of(tensor)) == 1


def _shape_of(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
