"""Find what a loss was divided by in an evaluation, from the calls that the loss function makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import distcore

#: The label that torch's cross entropy ignores by default, with which collators pad.
IGNORED_LABEL = -100
#: The losses over labels, with the defaults of their arguments.
_LABEL_LOSSES: Mapping[Callable[..., Any], Mapping[str, Any]] = {
    function: {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for function in (functional.cross_entropy, functional.nll_loss)
}
_DIVISIONS = (torch.Tensor.div, torch.Tensor.__truediv__, torch.div)
_SUMS = (torch.Tensor.sum, torch.sum)
_SELECTIONS = (torch.Tensor.__getitem__, torch.Tensor.masked_select, torch.masked_select)


def stacked(divisors: Sequence[torch.Tensor]) -> torch.Tensor:
    device = max((divisor.device for divisor in divisors), key=lambda device: device.type != "cpu")
    return torch.stack([divisor.detach().to(device, torch.float64) for divisor in divisors])


def _named_arguments(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _LABEL_LOSSES[function]
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _label_count(call: Mapping[str, Any]) -> torch.Tensor | None:
    """What a cross entropy with these arguments is divided by, if it is a mean over labels."""
    target = call["target"]
    if call["reduction"] != "mean" or target.is_floating_point():
        return None
    counts: torch.Tensor = target != call["ignore_index"]
    if call["weight"] is not None:
        counts = call["weight"][(target * counts).long()] * counts
    return counts.sum()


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
        self._compiled_sums: list[torch.Tensor] = []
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
        if not isinstance(result, torch.Tensor):
            return result
        if torch.compiler.is_compiling():
            if not result.ndim:
                self._note_compiled(result, func, args, kwargs or {})
            return result
        if result.ndim:
            if func in _SELECTIONS and len(args) == 2 and getattr(args[1], "dtype", None) == torch.bool:
                self._selected = len(result)
        elif func in _LABEL_LOSSES:
            self._note_label_loss(result, _named_arguments(func, args, kwargs or {}))
        elif (func in _SUMS and args and args[0].ndim) or (kwargs and kwargs.get("reduction") == "sum"):
            self._sums[id(result)] = result
            self._sums_samples |= bool(args) and args[0].shape[:1] == (self._samples,)
        elif func in _DIVISIONS and len(args) == 2 and id(args[0]) in self._sums:
            self._quotients[id(result)] = result, args[1]
        else:
            self._note_other(result, [value for value in args if isinstance(value, torch.Tensor)])
        return result

    def _note_compiled(
        self, result: torch.Tensor, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """The compiler traces this, and makes each count an output of its graph. Tensors have no ids there."""
        count = None
        are_sums = [any(value is total for total in self._compiled_sums) for value in args if torch.is_tensor(value)]
        call = _named_arguments(func, args, kwargs) if func in _LABEL_LOSSES else kwargs
        if func in _DIVISIONS and len(are_sums) == 2 and are_sums[0]:
            count = args[1]
        elif func in _SUMS or call.get("reduction") == "sum" or (are_sums and all(are_sums)):
            self._compiled_sums.append(result)
        elif func in _LABEL_LOSSES:
            count = _label_count(call)
        if count is not None:
            self.label_counts.append(count)
            self.is_needed = True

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
        if call["reduction"] == "sum":
            self._sums[id(result)] = result
            self._sums_samples = True
        count = _label_count(call)
        if count is None:
            return
        self.label_counts.append(count)
        is_usual = call["weight"] is None and call["ignore_index"] == IGNORED_LABEL
        self.is_needed |= not is_usual or call["target"].numel() != self._samples

    def mean(self, loss: object) -> distcore.Mean:
        """Describe what the function has returned."""
        if id(loss) in self._quotients:
            self.is_needed = True
            return distcore.Mean(self._quotients[id(loss)][1])
        if self.label_counts:
            return distcore.Mean(stacked(self.label_counts).sum().float())
        return distcore.Mean(is_sum=self._sums_samples and id(loss) in self._sums)
