"""The user's loss function, and the sums that turn its values into the loss of a global batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, SupportsFloat, TypeVar

from distcore.errors import DistcoreError
from distcore.training.micro_batches import MicroBatch

if TYPE_CHECKING:
    from distcore.training.backend import EngineHooks

Tensor = TypeVar("Tensor")
_ONCE = "in a pipeline, the loss function must call the model exactly once"


@dataclass(frozen=True)
class Term:
    """One micro-batch's part of the loss. Its numbers may still be on the device."""

    #: The loss function's mean or sum, detached.
    value: SupportsFloat
    #: What turns ``value`` into a sum: the number of samples for a mean, and 1 for a sum.
    factor: int
    weight: SupportsFloat
    rows: int


class Losses(Generic[Tensor]):
    """Calls the loss function for an Engine, and weighs what it returns.

    The weight of a step is known only after its last forward pass. So each sum is divided by the weight that is
    ``expected``, which keeps gradients in their usual range, and the update makes up the difference.
    """

    def __init__(self, engine: EngineHooks[Any, Any, Tensor], function: Callable[..., object] | None) -> None:
        self._engine = engine
        self._data_ranks = engine.strategy.plan.layout.size("data")
        #: The user's loss function; during ``predict``, the function that was passed to it.
        self.function = function
        #: The total weight of the last step, which is the best guess for the next.
        self.expected: float = engine.strategy.plan.batch.global_size or self._data_ranks
        #: A further factor for every loss, which keeps fp16 gradients from vanishing.
        self.scale = 1.0
        self._terms: dict[object, Term] = {}
        self._predictions: dict[object, object] | None = None

    def __len__(self) -> int:
        return len(self._terms)

    @property
    def multiplier(self) -> float:
        """What a micro-batch's summed loss is multiplied by. It undoes the frameworks' average over data ranks."""
        return self._data_ranks * self.scale / self.expected

    def of(self, model: object, micro: MicroBatch) -> Tensor:
        """The tensor to call backward on. A micro-batch counts once, however often it is run."""
        return self.count(self._call(model, micro), micro)

    def count(self, result: Any, micro: MicroBatch | None = None) -> Tensor:
        """Record a mean or ``(sum, weight)``, and return the tensor to call backward on."""
        engine: EngineHooks[Any, Any, Any] = self._engine
        if self._predictions is not None:
            if micro and not micro.is_filler:
                self._predictions[micro.key] = result
            return self._engine.as_scalar(0.0)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        value, weight = result if is_pair else (result, micro.rows if micro else 1)
        if not engine.is_tensor(value) or any(size != 1 for size in value.shape):
            got = f"the shape {tuple(value.shape)}" if engine.is_tensor(value) else type(value).__name__
            raise DistcoreError(f"a loss is a tensor with one number, or (sum, weight); got {got}")
        value = engine.as_scalar(value)
        factor = 1 if is_pair else weight
        if micro and micro.is_filler:
            factor = 0
        else:
            weight = engine.detach(weight) if engine.is_tensor(weight) else weight
            term = Term(engine.detach(value), factor, weight, micro.rows if micro else 0)
            self._terms[micro.key if micro else object()] = term
        scaled: Tensor = value * (factor * self.multiplier)
        return scaled

    def take_terms(self) -> list[Term]:
        """What has been recorded since the last call, without waiting for the device."""
        terms = list(self._terms.values())
        self._terms = {}
        return terms

    def take(self) -> tuple[float, float, float]:
        """This rank's summed loss, weight and samples since the last call."""
        terms = self.take_terms()
        total = sum(float(term.value) * term.factor for term in terms)
        return total, sum(float(term.weight) for term in terms), sum(term.rows for term in terms)

    def inputs_for(self, model: Any, micro: MicroBatch) -> tuple[Any, ...]:
        """For a pipeline's first stage: the arguments with which the loss function calls the model."""

        def stop(*arguments: object, **keywords: object) -> None:
            bound = inspect.signature(model.forward).bind(*arguments, **keywords) if keywords else None
            if bound and bound.kwargs:
                name = next(iter(bound.kwargs))
                raise DistcoreError(f"a pipeline passes the model's arguments by position, but got {name}=")
            raise _ModelCalled(*(bound.args if bound else arguments))

        try:
            self._call(_ModelProxy(model, stop), micro)
        except _ModelCalled as call:
            return call.args
        raise DistcoreError(_ONCE)

    def of_output(self, model: object, output: object, micro: MicroBatch) -> Tensor:
        """For a pipeline's last stage: like ``of``, where calling the model returns ``output``."""
        outputs = [output]

        def return_output(*arguments: object, **keywords: object) -> object:
            if not outputs:
                raise DistcoreError(_ONCE)
            return outputs.pop()

        return self.of(_ModelProxy(model, return_output), micro)

    @contextmanager
    def _predicting(self, function: Callable[..., object]) -> Iterator[dict[object, object]]:
        """Call ``function`` in place of the loss function, and keep its results under their micro-batches' keys."""
        loss_function = self.function
        self.function = function
        self._predictions = {}
        try:
            yield self._predictions
        finally:
            self.function = loss_function
            self._predictions = None

    def _takes(self, count: int) -> bool:
        """Whether the function can be called with a model and ``count`` more arguments."""
        try:
            inspect.signature(self.function or print).bind(*[None] * (count + 1))
        except TypeError:
            return False
        except ValueError:  # it has no signature
            pass
        return True

    def _call(self, model: object, micro: MicroBatch) -> object:
        if self.function is None:
            raise DistcoreError("step() and evaluate() need a loss function; pass loss_fn when you make the engine")
        return self._engine.call_function(self.function, model, micro)


class _ModelCalled(BaseException):
    """Ends the loss function at its call of the model, past any ``except Exception`` in it."""


class _ModelProxy:
    """The model's attributes, with another call."""

    def __init__(self, model: Any, call: Callable[..., object]) -> None:
        self._model = model
        self.forward = call

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self.forward(*arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __getitem__(self, index: object) -> object:
        return self._model[index]
