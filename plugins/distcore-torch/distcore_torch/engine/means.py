"""Find what a mean was divided by, so that the means of micro-batches can be combined into that of their batch."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Literal

import torch

import distcore
from distcore_torch.engine import loss_graph
from distcore_torch.engine.divisors import IGNORED_LABEL, DivisorWatcher, stacked


def reduction_of(loss: torch.Tensor) -> Literal["mean", "sum"] | None:
    terms = loss_graph.terms_of(loss)
    is_scaled = any(total.divisors or total.is_averaged for total in terms.sums)
    if terms.unknown or terms.compiled_sums or is_scaled or loss_graph.is_product(loss):
        return None
    has_means = bool(terms.divisors or terms.plain_means)
    if has_means == bool(terms.sums):
        return None
    return "mean" if has_means else "sum"


def count_padding(batch: Sequence[torch.Tensor]) -> torch.Tensor | int:
    return sum((tensor == IGNORED_LABEL).sum() for tensor in batch if tensor.dtype == torch.int64)


def _has_padding(batch: Sequence[torch.Tensor]) -> bool:
    return any(tensor.dtype == torch.int64 and tensor.numel() and int(tensor.min()) < 0 for tensor in batch)


def _describe_sums(terms: loss_graph.Terms, samples: Collection[int], is_own_pass: bool) -> distcore.Mean | None:
    """Describe a loss whose terms are all sums of one kind. Otherwise, move the sums that are means among the means."""
    are_alone = not (terms.plain_means or terms.divisors or terms.unknown)
    if are_alone and len(terms.sums) == 1 and terms.sums[0].count is not None:
        return distcore.Mean(terms.sums[0].count)
    counts = {math.prod(total.divisors) for total in terms.sums}
    # Where some values are left out, a Python number is taken for their count, as in ``mask.sum().item()``.
    is_counted = [bool(total.divisors and (total.is_masked or total.weights)) for total in terms.sums]
    if are_alone and all(is_counted) and len(counts) == 1:
        count = abs(counts.pop())
        is_known = any(_is_averaged(total, samples) for total in terms.sums)
        return distcore.Mean(count, may_be_constant=None if is_known else partial(_counts_nothing, count, terms.sums))
    true_sums = [
        total
        for total, is_mean in zip(terms.sums, is_counted, strict=True)
        if not (is_mean or _is_averaged(total, samples) or (is_own_pass and total.divisors))
    ]
    terms.plain_means += len(terms.sums) - len(true_sums)
    terms.sums = true_sums
    return distcore.Mean(is_sum=True) if are_alone and not (terms.plain_means or terms.penalties) else None


def _counts_nothing(divisor: float, sums: Sequence[loss_graph.Sum]) -> bool:
    """Whether a number is other than what the masks or the labels add up to, also over the values of each row."""
    for total in sums:
        for mask in (*total.weights, *([] if total.labels is None else [total.labels])):
            count = max(float(mask.sum()), 1.0)
            values_in_row = math.prod(total.shapes[0]) / mask.numel() if mask.ndim else 1
            if any(math.isclose(divisor, count * times, abs_tol=1e-2) for times in (1, values_in_row)):
                return False
    return True


def _is_averaged(total: loss_graph.Sum, samples: Collection[int]) -> bool:
    """Whether a sum has been made a mean: by its samples or its size, or by weights that add up to 1."""
    counts = {*samples, *(count for shape in total.shapes for count in itertools.accumulate(shape, operator.mul))}
    counts |= {2 * count for count in samples}  # as in the textbook's halved squared error
    numbers = [*total.divisors, *(1 / factor for factor in total.factors)]
    if len(numbers) > 1:
        numbers.append(math.prod(numbers))
    is_divided = any(math.isclose(abs(number), count) for number in numbers for count in counts)
    return total.is_averaged or is_divided or any(map(_are_fractions_of_one, total.weights))


def _are_fractions_of_one(weights: torch.Tensor) -> bool:
    return weights.is_floating_point() and bool(((weights.sum() - 1).abs() < 1e-2) & (weights.max() < 1))


def _mean_over(divisors: Sequence[torch.Tensor]) -> distcore.Mean:
    if len(divisors) == 1:
        return distcore.Mean(divisors[0].detach())
    counts = stacked(divisors)
    total = counts.sum()
    # This is zero where the divisors are equal, and follows the total wherever they keep their proportions.
    spread = counts.norm() * math.sqrt(len(divisors)) - total
    return distcore.Mean(total.float(), spread)


class Means:
    """Describes one Engine's means, in training and in evaluation."""

    def __init__(self, tensors_in: Callable[[object], Sequence[torch.Tensor]], micro_size: int | None) -> None:
        self._tensors_in = tensors_in
        self._micro_size = micro_size
        #: Watching slows every operation, so it ends once a micro-batch has shown that there is nothing to see.
        self._watches = True
        #: The number of labels in a sample, where a batch without padding need not be watched to know it.
        self._labels_per_sample = 0
        self._evaluates_sum = False
        #: The lengths of the stacks of losses that are not one for each sample, though a short batch may be as long.
        self._stacks: set[int] = set()
        self._evaluated: distcore.Mean | None = None

    def evaluate(self, call: Callable[[], object], micro: distcore.MicroBatch) -> object:
        """Return ``call()``, which runs the loss function without gradients."""
        self._evaluated = None
        if self._watches or (self._labels_per_sample and _has_padding(self._tensors_in(micro.values))):
            with DivisorWatcher(micro.rows) as watcher:
                loss = call()
            self._evaluated = watcher.mean(loss)
            self._evaluates_sum = self._evaluated.is_sum
            self._watches = watcher.is_needed
            self._labels_per_sample = len(watcher.label_counts)
            return loss
        loss = call()
        labels = self._labels_per_sample * micro.rows
        self._evaluated = distcore.Mean(labels or None, is_sum=self._evaluates_sum)
        return loss

    def inspect(self, loss: torch.Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        evaluated = self._evaluated
        self._evaluated = None
        if evaluated is not None and loss.grad_fn is None:
            return evaluated
        terms = loss_graph.terms_of(loss, None if micro.rows in self._stacks else micro.rows)
        self._stacks.update(terms.stacks)
        if not (terms.sums or terms.compiled_sums):
            return self._weigh(terms, micro)
        # A script may divide even a short batch's sum by the usual size. Of its own pass, the size is not known.
        samples = (micro.rows, self._micro_size or micro.rows)
        compiled_sums = [total for total in terms.compiled_sums if not _is_averaged(total, samples)]
        terms.plain_means += len(terms.compiled_sums) - len(compiled_sums)
        # Compiled code hides the weights in a sum, which may add up to 1. So it cannot be added up as others are.
        terms.unknown += len(compiled_sums)
        mean = _describe_sums(terms, samples, is_own_pass=not micro.values) if terms.sums else None
        if mean is not None:
            return mean
        has_sum = any(total.shapes[0][:1] == (micro.rows,) for total in (*terms.sums, *compiled_sums))
        return self._weigh(terms, micro)._replace(has_sum=has_sum)

    def _weigh(self, terms: loss_graph.Terms, micro: distcore.MicroBatch) -> distcore.Mean:
        if terms.divisors and terms.plain_means:
            # The terms need different weights, unless every micro-batch is padded alike.
            return distcore.Mean(other_count=sum(terms.sizes) - stacked(terms.divisors).sum())
        if terms.divisors:
            return _mean_over(terms.divisors)
        if terms.unknown:  # as in a compiled or fused loss
            return distcore.Mean(other_count=count_padding(self._tensors_in(micro.values)))
        if terms.plain_means == len(terms.selections) and len(set(terms.selections)) == 1:
            return distcore.Mean(terms.selections[0])
        return distcore.Mean()
