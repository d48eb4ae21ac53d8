"""The user's loss function, and the sums that turn its values into the loss of a global batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

import distcore
from distcore_torch.engine.batches import MicroBatch


class Losses:
    """Calls the loss function, and counts what it gives.

    The weight of a step is known only after its last forward pass. So each sum is divided by the weight that is
    ``expected``, which keeps gradients in their usual range, and the update makes up the difference.
    """

    def __init__(self, function: Callable[..., Any] | None, device: Any, ranks: int, expected: float) -> None:
        self._function, self._device, self._ranks = function, device, ranks
        self.expected = expected
        #: A further factor for every loss, which keeps fp16 gradients from vanishing.
        self.scale = 1.0
        self._counted: dict[object, tuple[Any, ...]] = {}

    def __len__(self) -> int:
        return len(self._counted)

    def of(self, model: Any, micro: MicroBatch) -> Any:
        """The tensor to call backward on. A micro-batch counts once, however often it is run."""
        return self.count(self._call(model, micro), micro)

    def count(self, result: Any, micro: MicroBatch | None = None) -> Any:
        """Take a mean, or ``(sum, weight)``. The frameworks average over data ranks, which is undone here."""
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        value, weight = result if is_pair else (result, micro.rows if micro else 1)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            got = f"the shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise distcore.DistcoreError(f"a loss is a tensor with one number, or (sum, weight); got {got}")
        value = _whole(value).reshape(())
        if micro and micro.is_filler:
            return value * 0.0
        value, factor = value if value.itemsize >= 4 else value.float(), 1 if is_pair else weight
        self._counted[micro.key if micro else object()] = (value.detach(), factor, _whole(weight))
        return value * (factor * self._ranks * self.scale / self.expected)

    def take(self) -> tuple[float, float]:
        """This rank's sum and weight since the last call."""
        counted, self._counted = self._counted.values(), {}
        return sum(float(value) * factor for value, factor, *_ in counted), sum(float(each[2]) for each in counted)

    def inputs_for(self, model: Any, micro: MicroBatch) -> tuple[Any, ...]:
        """For a pipeline's first stage: the arguments with which the loss function calls the model."""

        def stop(*arguments: Any, **keywords: Any) -> None:
            bound = inspect.signature(model.forward).bind(*arguments, **keywords) if keywords else None
            if bound and bound.kwargs:
                name = next(iter(bound.kwargs))
                raise distcore.DistcoreError(f"a pipeline passes the model's arguments by position, but got {name}=")
            raise _Called(*(bound.args if bound else arguments))

        try:
            self._call(_StandIn(model, stop), micro)
        except _Called as call:
            return call.args
        raise distcore.DistcoreError(_ONCE)

    def of_output(self, model: Any, output: Any, micro: MicroBatch) -> Any:
        """For a pipeline's last stage: like ``of``, where calling the model gives ``output``."""
        outputs = [output]

        def give(*arguments: Any, **keywords: Any) -> Any:
            if not outputs:
                raise distcore.DistcoreError(_ONCE)
            return outputs.pop()

        return self.of(_StandIn(model, give), micro)

    def takes(self, count: int) -> bool:
        """Whether the loss function can be called with a model and ``count`` more arguments."""
        try:
            inspect.signature(self._function or print).bind(*[None] * (count + 1))
        except TypeError:
            return False
        except ValueError:  # it has no signature
            pass
        return True

    def _call(self, model: Any, micro: MicroBatch) -> Any:
        if self._function is None:
            raise distcore.DistcoreError("step() and evaluate() need a loss function; pass one to prepare()")
        return self._function(model, *micro.on(self._device))


_ONCE = "in a pipeline, the loss function must call the model exactly once"


class _Called(BaseException):
    """Ends the loss function at its call of the model, past any ``except Exception`` in it."""


class _StandIn:
    """The model's attributes, with another call."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        self._model, self.forward = model, call

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.forward(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _whole(value: Any) -> Any:
    return value.full_tensor() if hasattr(value, "full_tensor") else value
