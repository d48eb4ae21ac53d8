"""Find what a mean was divided by, so that the means of micro-batches can be combined into that of their batch."""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import distcore
from distcore_torch.engine import loss_graph

#: The label that torch's cross entropy ignores by default, with which collators pad.
IGNORED_LABEL = -100
_LABEL_LOSSES = {function: inspect.signature(function) for function in (functional.cross_entropy, functional.nll_loss)}
_DIVISIONS = (torch.Tensor.div, torch.Tensor.__truediv__, torch.div)
_SUMS = (torch.Tensor.sum, torch.sum)
_SELECTIONS = (torch.Tensor.__getitem__, torch.Tensor.masked_select, torch.masked_select)


def reduction_of(loss: torch.Tensor) -> Literal["mean", "sum"] | None:
    terms = loss_graph.terms_of(loss)
    is_scaled = any(total.divisors or total.is_averaged for total in terms.sums)
    if terms.unknown or is_scaled or loss_graph.is_product(loss):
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
        return distcore.Mean(abs(counts.pop()))
    true_sums = [
        total
        for total, is_mean in zip(terms.sums, is_counted, strict=True)
        if not (is_mean or _is_averaged(total, samples) or (is_own_pass and total.divisors))
    ]
    terms.plain_means += len(terms.sums) - len(true_sums)
    terms.sums = true_sums
    return distcore.Mean(is_sum=True) if are_alone and not (terms.plain_means or terms.penalties) else None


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
    counts = _stacked(divisors)
    total = counts.sum()
    # This is zero where the divisors are equal, and follows the total wherever they keep their proportions.
    spread = counts.norm() * math.sqrt(len(divisors)) - total
    return distcore.Mean(total.float(), spread)


def _stacked(divisors: Sequence[torch.Tensor]) -> torch.Tensor:
    device = max((divisor.device for divisor in divisors), key=lambda device: device.type != "cpu")
    return torch.stack([divisor.detach().to(device, torch.float64) for divisor in divisors])


class DivisorWatcher(TorchFunctionMode):
    """An evaluation records no graph, so this sees the divisors in the calls that the loss function makes."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        #: The number of rows that a mask has last selected.
        self._selected: int | None = None
        self.label_counts: list[torch.Tensor] = []
        #: The sums and the means with a divisor of their own, and what has been computed from those, by their ids.
        self._sums: dict[int, torch.Tensor] = {}
        self._quotients: dict[int, tuple[torch.Tensor, torch.Tensor | float]] = {}
        self._sums_samples = False
        #: Whether some divisor may be other than the number of samples even in a batch with no padding.
        self.is_needed = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not isinstance(result, torch.Tensor):
            return result
        if result.ndim:
            if func in _SELECTIONS and len(args) == 2 and getattr(args[1], "dtype", None) == torch.bool:
                self._selected = len(result)
        elif func in _LABEL_LOSSES:
            call = _LABEL_LOSSES[func].bind(*args, **(kwargs or {}))
            call.apply_defaults()
            self._note_label_loss(result, call.arguments)
        elif (func in _SUMS and args and args[0].ndim) or (kwargs and kwargs.get("reduction") == "sum"):
            self._sums[id(result)] = result
            self._sums_samples |= bool(args) and args[0].shape[:1] == (self._samples,)
        elif func in _DIVISIONS and len(args) == 2 and id(args[0]) in self._sums:
            self._quotients[id(result)] = result, args[1]
        else:
            self._note_other(result, [value for value in args if isinstance(value, torch.Tensor)])
        return result

    def _note_other(self, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        if not inputs:
            return
        if all(id(tensor) in self._sums for tensor in inputs):
            self._sums[id(result)] = result
        elif len(inputs) == 1 and id(inputs[0]) in self._quotients:
            self._quotients[id(result)] = result, self._quotients[id(inputs[0])][1]
        elif self._selected is not None and inputs[0].shape[:1] == (self._selected,):
            self._quotients[id(result)] = result, self._selected

    def _note_label_loss(self, result: torch.Tensor, call: Mapping[str, Any]) -> None:
        target = call["target"]
        if call["reduction"] == "sum":
            self._sums[id(result)] = result
            self._sums_samples = True
        if call["reduction"] != "mean" or target.is_floating_point():
            return
        counts = target != call["ignore_index"]
        if call["weight"] is not None:
            counts = call["weight"][(target * counts).long()] * counts
        self.label_counts.append(counts.sum())
        is_usual = call["weight"] is None and call["ignore_index"] == IGNORED_LABEL
        self.is_needed |= not is_usual or target.numel() != self._samples

    def mean(self, loss: object) -> distcore.Mean:
        """Describe what the function has returned."""
        if id(loss) in self._quotients:
            self.is_needed = True
            return distcore.Mean(self._quotients[id(loss)][1])
        if self.label_counts:
            return distcore.Mean(_stacked(self.label_counts).sum().float())
        return distcore.Mean(is_sum=self._sums_samples and id(loss) in self._sums)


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
        if not terms.sums:
            return self._weigh(terms, micro)
        # A script may divide even a short batch's sum by the usual size. Of its own pass, the size is not known.
        mean = _describe_sums(terms, (micro.rows, self._micro_size or micro.rows), is_own_pass=not micro.values)
        if mean is not None:
            return mean
        has_sum = any(total.shapes[0][:1] == (micro.rows,) for total in terms.sums)
        return self._weigh(terms, micro)._replace(has_sum=has_sum)

    def _weigh(self, terms: loss_graph.Terms, micro: distcore.MicroBatch) -> distcore.Mean:
        if terms.divisors and terms.plain_means:
            # The terms need different weights, unless every micro-batch is padded alike.
            return distcore.Mean(other_count=sum(terms.sizes) - _stacked(terms.divisors).sum())
        if terms.divisors:
            return _mean_over(terms.divisors)
        if terms.unknown:  # as in a compiled or fused loss
            return distcore.Mean(other_count=count_padding(self._tensors_in(micro.values)))
        if terms.plain_means == len(terms.selections) and len(set(terms.selections)) == 1:
            return distcore.Mean(terms.selections[0])
        return distcore.Mean()
