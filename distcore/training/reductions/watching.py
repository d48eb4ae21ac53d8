"""Note the operands of the operations that may be a loss's last, as the loss function runs."""

from __future__ import annotations

import functools
import math
import numbers
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distcore.training.reductions.graph import GradientGraph

Operation = Callable[..., Any]
#: A model may run any number of operations, and only the last few matter.
_MOST_RESULTS = 256
_MOST_FACTORS = 32


@dataclass(eq=False)
class Note:
    """One operation."""

    kind: Literal["sum", "mean", "product", "quotient"]
    #: The key of its node in the graph, if it has one.
    node: Hashable
    #: Its result, if that is one number.
    value: Any = None
    #: The shape of what a sum or a mean has reduced.
    shape: tuple[int, ...] = ()
    #: The factor or divisor: a number or a tensor. It is None where that has a gradient.
    operand: Any = None
    #: The labels that a mean is over, where they are not its samples; or the value of a divisor that is a tensor.
    labels: float | None = None
    #: Whether the divisor is itself a mean, as in ``(losses * mask).mean() / mask.mean()``.
    is_by_mean: bool = False


class _Fractions(NamedTuple):
    """Values that have just been divided by a tensor of one number, so that their sum would be a mean."""

    identity: int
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

    def forget(self) -> None:
        """Begin another loss."""
        self.results.clear()
        self.factors.clear()
        self._label_counts.clear()
        self._fractions = None

    def watch_sum(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_sum)

    def watch_mean(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_mean)

    def watch_product(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_product)

    def watch_quotient(self, operation: Operation) -> Operation:
        return self._watch(operation, self._note_quotient)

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

    def note_fused_mean(self, result: Any, labels: float) -> None:
        """One operation has computed losses and divided their sum by ``labels``."""
        self._add("mean", result).labels = labels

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

    def _add(self, kind: Any, result: Any) -> Note:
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
            if self._fractions and self._fractions.identity == id(source):
                note.labels = float(self._fractions.divisor)
        self._fractions = None

    def _note_mean(self, result: Any, source: Any = None, *_: object) -> None:
        """A mean is over labels if it has as many values as a mask has picked, or as a loss had labels."""
        if _is_one_number(result):
            note = self._add("mean", result)
            note.shape = _shape_of(source)
            sizes = (note.shape[0], math.prod(note.shape)) if note.shape else ()
            note.labels = next((size for size in sizes if size in self._label_counts), None)

    def _note_product(self, result: Any, *factors: Any) -> None:
        if self.graph.node_of(result) is not None:
            constants = [factor for factor in factors if _is_number(factor) or not self.graph.has_gradient(factor)]
            self._add("product", result).operand = constants[0] if constants else None

    def _note_quotient(self, result: Any, dividend: Any = None, divisor: Any = None, *_: object) -> None:
        earlier = [self.results[place] for place in range(-min(len(self.results), 2), 0)]
        note = self._add("quotient", result)
        if _is_number(divisor):
            note.operand = divisor
            follows_two_sums = [other.kind for other in earlier] == ["sum", "sum"]
            if note.value is not None and follows_two_sums and float(earlier[-1].value) == divisor:
                note.labels = divisor
        elif divisor is not None and _is_one_number(divisor) and not self.graph.has_gradient(divisor):
            note.operand = self.graph.detach(divisor)
            if note.value is None:  # it is read only if the loss turns out to be the sum of these
                self._fractions = _Fractions(id(result), note.operand)
            else:
                _count_labels(note, earlier)


def _count_labels(quotient: Note, earlier: list[Note]) -> None:
    """Read a divisor. ``earlier`` are the last two results before it, which are often its two operands."""
    quotient.labels = float(quotient.operand)
    if earlier and earlier[-1].kind == "mean" and float(earlier[-1].value) == quotient.labels:
        quotient.is_by_mean = True
        quotient.labels *= math.prod(earlier[-1].shape)
    elif quotient.labels == 1 and len(earlier) == 2 and not any(float(note.value) for note in earlier):
        quotient.labels = 0.0  # a count of no labels is often raised to 1, to avoid a NaN


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _is_one_number(tensor: object) -> bool:
    return math.prod(_shape_of(tensor)) == 1


def _shape_of(value: object) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))
