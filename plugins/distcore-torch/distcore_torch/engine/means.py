"""Find what a mean was divided by, so that the means of micro-batches can be combined into that of their batch."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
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


def inspect_mean(loss: torch.Tensor, samples: int, batch: Callable[[], Sequence[torch.Tensor]]) -> distcore.Mean:
    """Describe a loss that has a graph. ``batch`` returns the tensors from which it was computed."""
    terms = loss_graph.terms_of(loss, samples)
    if terms.divisors and terms.plain_means:
        # The terms need different weights, unless every micro-batch is padded alike.
        return distcore.Mean(other_count=sum(terms.sizes) - _stacked(terms.divisors).sum())
    if terms.divisors:
        return _mean_over(terms.divisors)
    if terms.unknown:  # as in a compiled or fused loss
        return distcore.Mean(other_count=count_padding(batch()))
    return distcore.Mean()


def reduction_of(loss: torch.Tensor) -> Literal["mean", "sum"] | None:
    terms = loss_graph.terms_of(loss)
    if terms.unknown or loss_graph.is_product(loss):
        return None
    has_means = bool(terms.divisors or terms.plain_means)
    if has_means == bool(terms.sums):
        return None
    return "mean" if has_means else "sum"


def count_padding(batch: Sequence[torch.Tensor]) -> torch.Tensor | int:
    return sum((tensor == IGNORED_LABEL).sum() for tensor in batch if tensor.dtype == torch.int64)


def _has_padding(batch: Sequence[torch.Tensor]) -> bool:
    return any(tensor.dtype == torch.int64 and tensor.numel() and int(tensor.min()) < 0 for tensor in batch)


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
        self.label_counts: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []
        self._quotients: list[tuple[torch.Tensor, torch.Tensor]] = []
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
        if torch.compiler.is_compiling() or not isinstance(result, torch.Tensor) or result.ndim:
            return result
        if func in _LABEL_LOSSES:
            call = _LABEL_LOSSES[func].bind(*args, **(kwargs or {}))
            call.apply_defaults()
            self._note_label_loss(result, call.arguments)
        elif func in _SUMS:
            self._sums.append(result)
        elif func in _DIVISIONS and len(args) == 2:
            self._note_division(result, *args)
        return result

    def _note_division(self, result: torch.Tensor, dividend: object, divisor: object) -> None:
        if isinstance(divisor, torch.Tensor) and any(dividend is total for total in self._sums):
            self._quotients.append((result, divisor))

    def _note_label_loss(self, result: torch.Tensor, call: Mapping[str, Any]) -> None:
        target = call["target"]
        if call["reduction"] == "sum":
            self._sums.append(result)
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
        for quotient, divisor in self._quotients:
            if quotient is loss:
                self.is_needed = True
                return distcore.Mean(divisor)
        if self.label_counts:
            return distcore.Mean(_stacked(self.label_counts).sum().float())
        return distcore.Mean()


class Means:
    """Describes one Engine's means, in training and in evaluation."""

    def __init__(self, tensors_in: Callable[[object], Sequence[torch.Tensor]]) -> None:
        self._tensors_in = tensors_in
        #: Watching slows every operation, so it ends once a micro-batch has shown that there is nothing to see.
        self._watches = True
        #: The number of labels in a sample, where a batch without padding need not be watched to know it.
        self._labels_per_sample = 0
        self._evaluated: distcore.Mean | None = None

    def evaluate(self, call: Callable[[], object], micro: distcore.MicroBatch) -> object:
        """Return ``call()``, which runs the loss function without gradients."""
        self._evaluated = None
        if self._watches or (self._labels_per_sample and _has_padding(self._tensors_in(micro.values))):
            with DivisorWatcher(micro.rows) as watcher:
                loss = call()
            self._evaluated = watcher.mean(loss)
            self._watches = watcher.is_needed
            self._labels_per_sample = len(watcher.label_counts)
            return loss
        loss = call()
        labels = self._labels_per_sample * micro.rows
        self._evaluated = distcore.Mean(labels or None)
        return loss

    def inspect(self, loss: torch.Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        evaluated = self._evaluated
        self._evaluated = None
        if evaluated is not None and loss.grad_fn is None:
            return evaluated
        return inspect_mean(loss, micro.rows, lambda: self._tensors_in(micro.values))
