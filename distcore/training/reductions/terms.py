"""Walk back from a loss to the reductions whose weighted sum it is."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Literal

from distcore.training.losses import Mean
from distcore.training.reductions.watching import Note, Watcher, number_in

#: How far back from a sum to look for its factors, and for the parameter of a penalty.
_DEPTH = 6
#: The products and quotients between a term and the loss, innermost first. None is one that was not watched.
_Scalings = tuple[Note | None, ...]


class LossTerms:
    """What a loss consists of.

    Args:
        watcher: It has watched the loss being computed.
        loss: A tensor of one number.
        samples: The numbers that a script might divide a sum by to get a mean over samples.
    """

    def __init__(self, watcher: Watcher, loss: Any, samples: Collection[int] = ()) -> None:
        self._graph = watcher.graph
        results = tuple(watcher.results)  # a loader's thread may be adding to them
        self._results = results
        self._notes = {note.node: note for note in (*watcher.factors, *results)}
        self._samples = samples
        self._most_losses = len([note for note in results if note.kind != "sum"])
        #: What each mean over labels was divided by.
        self._divisors: list[float] = []
        self._plain_means = 0
        self._sums = 0
        self._penalties = 0
        self._unknown = 0
        self._is_scaled = False
        #: Whether some divisor is a Python number that nothing has shown to be a count.
        self._may_be_constant = False
        root = self._graph.node_of(loss)
        if root is None:
            self._match(loss, results)
        else:
            self._walk(root)

    def mean(self, samples: int, count_padding: Callable[[], int]) -> Mean:
        is_mixed = bool(self._divisors or self._plain_means or self._penalties)
        if self._sums and not (is_mixed or self._unknown):
            return Mean(is_sum=True)
        has_sum = bool(self._sums) and is_mixed
        if not self._divisors:
            return Mean(other_count=count_padding() if self._unknown else 0, has_sum=has_sum)
        counts = self._divisors + [float(samples)] * self._plain_means
        # One weight serves every term only if their counts stay in proportion, and only then does this too.
        mixture = sum(math.sqrt(place) * (count - counts[0]) for place, count in enumerate(counts))
        divisor = sum(counts) / len(counts)
        return Mean(divisor, mixture, has_sum=has_sum, may_be_constant=lambda: self._may_be_constant)

    def reduction(self) -> Literal["mean", "sum"] | None:
        has_means = bool(self._divisors or self._plain_means)
        if self._unknown or self._is_scaled or has_means == bool(self._sums):  # a factor can turn one into the other
            return None
        return "mean" if has_means else "sum"

    def _match(self, loss: Any, results: Collection[Note]) -> None:
        """An evaluation has no graph. Its loss is the result that equals it, or else follows the first that counts."""
        means = [note for note in results if note.kind == "mean" and note.shape and not self._is_few_numbers(note)]
        notes = [note for note in results if note in means or note.labels is not None]
        counted = [note for note in notes if note.labels is not None]
        self._is_scaled = True
        if not notes:
            self._unknown += 1
        elif len(notes) == 1 and counted:
            self._divisors = [counted[0].labels or 0.0]
        elif counted:
            value = number_in(loss)
            labels = next((note for note in reversed(notes) if number_in(note.value) == value), counted[0]).labels
            self._divisors = [] if labels is None else [labels]

    def _walk(self, root: Any) -> None:
        graph = self._graph
        self._is_scaled = root.name() in graph.products and self._kind_of(root) != "quotient"
        seen = set()
        waiting: list[tuple[Any, _Scalings]] = [(root, ())]
        while waiting:
            node, scalings = waiting.pop()
            key = graph.key_of(node)
            if key in seen:
                continue
            seen.add(key)
            name = node.name()
            note = self._notes.get(key)
            if name in graph.linear or name in graph.stacks or self._combines_losses(node, note):
                waiting += [(source, scalings) for source in graph.inputs_of(node)]
            elif name in graph.products and not (note and note.kind == "quotient" and note.operand is None):
                waiting += [(source, (note, *scalings)) for source in graph.inputs_of(node)]
            elif name in graph.means or (note and note.kind == "mean"):
                self._add_mean(node, note, scalings)
            elif name in graph.sums or (note and note.kind == "sum"):
                self._add_sum(node, note, scalings)
            else:
                self._unknown += 1

    def _combines_losses(self, node: Any, note: Note | None) -> bool:
        """Whether it is a sum or a mean of one number, or of a stack of several heads' losses."""
        if note is None or note.kind not in ("sum", "mean") or note.labels is not None:
            return False
        is_of_stack = any(source.name() in self._graph.stacks for source in self._graph.inputs_of(node))
        return not note.shape or (is_of_stack and self._is_few_numbers(note))

    def _is_few_numbers(self, note: Note) -> bool:
        """Whether what it reduces could be results that have been noted, and is no value for each sample."""
        return len(note.shape) == 1 and note.shape[0] not in self._samples and note.shape[0] <= self._most_losses

    def _kind_of(self, node: Any) -> str | None:
        note = self._notes.get(self._graph.key_of(node))
        return note.kind if note else None

    def _add_mean(self, node: Any, note: Note | None, scalings: _Scalings) -> None:
        labels = note.labels if note else None
        for scaling in scalings:
            if scaling and scaling.is_by_mean:
                labels = scaling.labels
        if labels is not None:
            self._divisors.append(labels)
        elif note and self._leaves_a_sum(note):
            (source,) = self._graph.inputs_of(node)
            self._add_sum(source, replace(note, shape=note.summed_shape), scalings)
        elif any(source.name() in self._graph.stacks for source in self._graph.inputs_of(node)):
            self._unknown += 1  # each of those losses has been reduced in a way of its own
        else:
            self._plain_means += 1

    def _leaves_a_sum(self, mean: Note) -> bool:
        """Whether it is a mean over other dimensions of a sum over the samples, as in ``losses.sum(0).mean()``."""
        return any(mean.summed_shape[:1] == (count,) and count not in mean.shape for count in self._samples)

    def _add_sum(self, node: Any, note: Note | None, outer: _Scalings) -> None:
        """It is a sum over samples only if every factor has been seen, and none makes a mean of it."""
        graph = self._graph
        sources = self._sources_of(node)
        names = {source.name() for source in sources}
        linear_sources = itertools.takewhile(lambda source: source.name() not in graph.non_linear, sources)
        inner = [self._notes.get(graph.key_of(source)) for source in linear_sources if source.name() in graph.products]
        scalings = [scaling for scaling in (*inner, *outer) if scaling and scaling.operand is not None]
        has_weights = any(scaling in inner and not _is_by_number(scaling) for scaling in scalings)
        if sources and not graph.inputs_of(sources[-1]) and not has_weights:
            self._penalties += 1
            return
        if note and note.labels is not None:
            self._divisors.append(note.labels)
            return
        # A Python number stands for a count, such as ``int(mask.sum())``, only where some values may be left out.
        is_masked = has_weights or bool(names & graph.maskings)
        for scaling in sorted(scalings, key=lambda scaling: scaling.kind != "quotient"):
            if scaling.kind == "quotient" and (is_masked or not _is_by_number(scaling)):
                self._divisors.append(number_in(scaling.operand) if scaling.labels is None else scaling.labels)
                if scaling.labels is None and _is_by_number(scaling) and note:
                    self._may_be_constant |= not (self._normalises(scaling, note.shape) or self._is_noted(scaling))
                return
            if scaling in outer and not _is_by_number(scaling):  # such as ``1 / mask.sum()``
                factor = number_in(scaling.operand)
                self._divisors.append(1 / abs(factor) if factor else 0.0)
                return
        if note is None or None in (*inner, *outer) or names & graph.stacks:
            self._unknown += 1
            return
        is_of_batch_means = bool(names & graph.means) and note.shape[0] not in self._samples
        if is_of_batch_means or any(self._normalises(scaling, note.shape) for scaling in scalings):
            self._plain_means += 1
        elif not any(_is_by_number(scaling) and scaling.operand == 0 for scaling in scalings):
            self._sums += 1

    def _is_noted(self, scaling: Note) -> bool:
        """Whether some sum has given its operand, as ``mask.sum()`` has in ``int(mask.sum())``."""
        counts = [max(number_in(note.value), 1) for note in self._results if note.kind == "sum" and note.node is None]
        return any(math.isclose(scaling.operand, count, abs_tol=1e-2) for count in counts)

    def _sources_of(self, node: Any) -> list[Any]:
        """The last operations on each element of what the node reduces, and the one before them."""
        graph = self._graph
        elementwise = graph.linear | graph.non_linear | graph.products
        sources: list[Any] = []
        while len(sources) < _DEPTH and (not sources or node.name() in elementwise):
            inputs = graph.inputs_of(node)
            if not inputs:
                break
            node = inputs[0]
            sources.append(node)
        return sources

    def _normalises(self, scaling: Note, shape: tuple[int, ...]) -> bool:
        """Whether it divides by the number of samples or of values, or weighs with weights that add up to 1."""
        operand = scaling.operand
        if not _is_by_number(scaling) and math.prod(operand.shape) > 1:
            weights = operand.astype("float32")
            return abs(number_in(weights.sum()) - 1) < 1e-3 and number_in(weights.max()) < 1
        number = abs(number_in(operand))
        divisor = 1 / number if scaling.kind == "product" and number else number
        doubled = [2 * count for count in self._samples] if scaling.kind == "quotient" else []  # half a squared error
        sizes = (*self._samples, *doubled, *itertools.accumulate(shape, operator.mul))
        is_unit_factor = scaling.kind == "product" and number == 1
        return not is_unit_factor and any(math.isclose(divisor, size, rel_tol=1e-5) for size in sizes)


def _is_by_number(scaling: Note) -> bool:
    return isinstance(scaling.operand, int | float)
