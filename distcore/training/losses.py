"""The user's loss function, and the weights that turn its values into the loss of a global batch."""

from __future__ import annotations

import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, SupportsFloat, TypeVar

from distcore.errors import DistcoreError
from distcore.plan.resolved import Plan
from distcore.training import pipeline_calls
from distcore.training.loss_scale import LossScale
from distcore.training.micro_batches import MicroBatch
from distcore.training.sums import LoggedSum, LossSums

Tensor = TypeVar("Tensor")
_Kind = Literal["weighted sum", "sum over samples", "mean over samples", "mean over labels"]
_REPORT_METRICS = "report any other value with engine.log(name=value)"


class Mean(NamedTuple):
    """What a backend can tell of a mean that a loss function has returned. Its numbers may be on the device."""

    #: What the loss was divided by, such as the number of labels that count. With None, it is weighed by its samples.
    divisor: Any = None
    #: A second count on which the loss depends, such as its padding. Unless it is in the same proportion to the weight
    #: in every micro-batch, no weights give the whole batch's gradient, and the step is refused.
    other_count: SupportsFloat = 0
    #: Whether it is no mean, but a sum over the samples. The micro-batches' losses are then added up.
    is_sum: bool = False
    #: Whether it has such a sum, but cannot be added up, as beside a mean. It then needs a given size of batch.
    has_sum: bool = False
    #: For a divisor that is a Python number: tells whether it may be a constant, and no count of labels. It may wait
    #: for the device, so it is called only in an Engine's first step.
    may_be_constant: Callable[[], bool] | None = None


class LossBackend(Protocol[Tensor]):
    """The methods of a ``Backend`` that losses need."""

    def is_tensor(self, value: object) -> bool: ...

    def as_scalar(self, value: Tensor | float) -> Tensor: ...

    def detach(self, tensor: Tensor) -> Tensor: ...

    def start_reading(self, scalars: Sequence[SupportsFloat]) -> Callable[[], Sequence[float]]: ...

    def call_function(self, function: Callable[..., object], model: object, micro: MicroBatch) -> object: ...

    def inspect_mean(self, loss: Tensor, micro: MicroBatch) -> Mean: ...

    def reduction_of(self, loss: Tensor) -> Literal["mean", "sum"] | None: ...


class _Term(NamedTuple):
    """One micro-batch's part of the loss. Its first three numbers may still be on the device."""

    value: SupportsFloat
    weight: SupportsFloat
    other_count: SupportsFloat
    kind: _Kind
    #: What a plain mean would be weighed by.
    share: int
    samples: int


@dataclass
class _Reading:
    """Terms and logged values on their way to the host."""

    terms: list[_Term]
    logged: list[tuple[str, int]]
    wait: Callable[[], Sequence[float]]


class Losses(Generic[Tensor]):
    """Calls the loss function for a backend, and weighs what it returns.

    The weight of a step is known only after its last forward pass. So each sum is divided by the weight that is
    ``expected``, which keeps gradients in their usual range, and the update makes up the difference.
    """

    #: Whether the function's results are kept as they are, as during ``predict``.
    are_predictions = False

    def __init__(self, backend: LossBackend[Tensor], plan: Plan, function: Callable[..., object] | None) -> None:
        self._backend: LossBackend[Any] = backend
        self._data_ranks = plan.layout.size("data")
        self._is_split_fixed = self._data_ranks == 1 or plan.is_set("batch.micro_size")
        #: The user's loss function; during ``predict``, the function that was passed to it.
        self.function = function
        #: The total weight of the last step, which is the best guess for the next.
        self.expected: float = plan.batch.global_size or self._data_ranks
        #: A further factor for every loss. A backend that leaves fp16's scaling to the Engine makes it dynamic.
        self.scale = LossScale()
        #: The micro-batch on which the function is running.
        self.running: MicroBatch | None = None
        #: Whether to look for a constant that would be taken for a count. The Engine does so in its first step alone,
        #: since in some later one the counts would be equal by chance.
        self.checks_divisors = not self._is_split_fixed
        self._doubtful_divisors: list[float] = []
        self._terms: dict[object, _Term] = {}
        self._logged: dict[tuple[object, str], tuple[SupportsFloat, int]] = {}
        self._readings: list[_Reading] = []
        self._is_evaluating = False
        #: Whether the function's pairs have shown themselves to be ``(sum, weight)``.
        self._pairs_are_weighted_sums = False
        #: The most samples that a loss has been trained on, and whether the last such loss was a sum.
        self._full_share = 0
        self._is_sum = False

    @property
    def multiplier(self) -> float:
        """What a micro-batch's summed loss is multiplied by. It undoes the frameworks' average over data ranks."""
        return self._data_ranks * self.scale.value / self.expected

    def of(self, model: object, micro: MicroBatch) -> Tensor:
        """The tensor to call backward on. A micro-batch counts once, however often it is run."""
        return self.count(self._call(model, micro), micro)

    def inputs_for(self, model: Any, micro: MicroBatch) -> tuple[Any, ...]:
        """For a pipeline's first stage: the arguments with which the loss function calls the model."""
        return pipeline_calls.inputs_of(model, lambda proxy: self._call(proxy, micro))

    def of_output(self, model: object, output: object, micro: MicroBatch) -> Tensor:
        """For a pipeline's last stage: like ``of``, where calling the model returns ``output``."""
        return self.of(pipeline_calls.returning(model, output), micro)

    def count(self, result: Any, micro: MicroBatch | None = None, *, share: int = 1) -> Tensor:
        """Record a mean or ``(sum, weight)``, and return the tensor to call backward on.

        Args:
            result: What the loss function returned.
            micro: The micro-batch that it was given, if the Engine called it.
            share: Otherwise, the number of samples that a mean stands for.
        """
        backend = self._backend
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        value = result[0] if is_pair else result
        if not self._is_one_number(value):
            raise DistcoreError(
                f"a loss is a tensor with one number, or (sum, weight); got {self._describe(value)}; {_REPORT_METRICS}"
            )
        key: object = object()
        samples = 0
        if micro is not None:
            key = micro.key
            samples = micro.rows
            share = 0 if micro.is_filler else micro.rows
        number = backend.as_scalar(value)
        factor: Any = 0.0
        if share and is_pair:
            factor = 1.0
            self._terms[key] = _Term(
                backend.detach(number), self._weight_of_pair(*result), 0, "weighted sum", share, samples
            )
        elif share:
            mean = backend.inspect_mean(value, micro or MicroBatch((), share))
            kind = self._kind_of(mean, share)
            if self.checks_divisors and not self._is_evaluating and mean.may_be_constant and mean.may_be_constant():
                self._doubtful_divisors.append(mean.divisor)
            weight = mean.divisor if kind == "mean over labels" else share
            factor = 1.0 if kind == "sum over samples" else weight
            self._terms[key] = _Term(backend.detach(number), weight, mean.other_count, kind, share, samples)
        scaled: Tensor = number if self._is_evaluating else number * (factor * self.multiplier)
        return scaled

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The context for passes that no backward pass follows. It drops whatever a failure leaves unread."""
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False
            self.discard()

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Keep numbers that the running function has logged, to be read with its loss."""
        micro = self.running
        assert micro is not None
        if not micro.is_filler:
            for name, value in values.items():
                self._logged[micro.key, name] = value, micro.rows

    def start_reading(self) -> None:
        """Begin to copy the numbers so far to the host.

        Call it before a step's last backward pass, and ``take`` waits only until the forward pass has ended.
        """
        if not (self._terms or self._logged):
            return
        terms = list(self._terms.values())
        scalars = [number for term in terms for number in (term.value, term.weight, term.other_count)]
        scalars += [value for value, _ in self._logged.values()]
        logged = [(name, rows) for (_, name), (_, rows) in self._logged.items()]
        self._readings.append(_Reading(terms, logged, self._backend.start_reading(scalars)))
        self._terms = {}
        self._logged = {}

    def take(self, into: LossSums) -> Mapping[str, LoggedSum]:
        """Add this rank's losses since the last call ``into`` the sums, and return what the function has logged."""
        self.start_reading()
        readings = self._readings
        self._readings = []
        logged: dict[str, LoggedSum] = defaultdict(LoggedSum)
        weights_of_pairs = []
        for reading in readings:
            values = iter(reading.wait())
            for term in reading.terms:
                value = next(values)
                weight = next(values)
                _add(into, term, value, weight, other_count=next(values))
                if term.kind == "weighted sum":
                    weights_of_pairs.append(weight)
            for (name, rows), value in zip(reading.logged, values, strict=True):
                logged[name].total += value * rows
                logged[name].samples += rows
        self._refuse_fractions(weights_of_pairs)
        into.add_doubtful_divisors(self._doubtful_divisors)
        self._doubtful_divisors = []
        return logged

    def discard(self) -> None:
        """Forget what has been recorded, as after a pass that has failed."""
        self._terms = {}
        self._logged = {}
        self._readings = []
        self._doubtful_divisors = []

    def takes(self, count: int) -> bool:
        """Whether the function can be called with a model and ``count`` more arguments."""
        if self.function is None:
            return True
        try:
            inspect.signature(self.function).bind(*[None] * (count + 1))
        except TypeError:
            return False
        except ValueError:  # it has no signature
            pass
        return True

    def _call(self, model: object, micro: MicroBatch) -> object:
        if self.function is None:
            raise DistcoreError("step() and evaluate() need a loss function; pass loss_fn when you make the engine")
        outer = self.running
        self.running = micro
        try:
            return self._backend.call_function(self.function, model, micro)
        finally:
            self.running = outer

    def _kind_of(self, mean: Mean, share: int) -> _Kind:
        """An evaluation has no graph, and a short batch's size may equal any constant, so both follow the full ones."""
        if mean.has_sum and not (self._is_split_fixed or self._is_evaluating):
            raise DistcoreError(
                "the loss has a sum over the samples beside a mean or a penalty, or in compiled code, so the result "
                "would depend on the number of ranks; divide that sum by the number of samples, or set batch.micro_size"
            )
        if not self._is_evaluating and share >= self._full_share:
            self._full_share = share
            self._is_sum = mean.is_sum
        is_sum = self._is_sum if self._full_share else mean.is_sum
        if is_sum:
            return "sum over samples"
        return "mean over samples" if mean.divisor is None else "mean over labels"

    def _weight_of_pair(self, total: Tensor, weight: Any) -> SupportsFloat:
        """Refuse a pair whose second value is a metric, where that can be told without reading it."""
        is_number = isinstance(weight, numbers.Real)
        if not (is_number or self._is_one_number(weight) or getattr(weight, "shape", None) == ()):
            raise DistcoreError(
                f"a pair from loss_fn is (sum, weight), but its second value is {self._describe(weight)}; "
                f"return the loss alone, and {_REPORT_METRICS}"
            )
        if not self._pairs_are_weighted_sums:
            reduction = self._backend.reduction_of(total)
            if reduction == "mean" and not (is_number and weight == 1):
                raise DistcoreError(
                    "a pair from loss_fn is (sum, weight), but its first value is a mean; return the mean alone, "
                    f"and {_REPORT_METRICS}"
                )
            self._pairs_are_weighted_sums = reduction == "sum"
        detached: SupportsFloat = self._backend.detach(weight) if self._backend.is_tensor(weight) else weight
        return detached

    def _refuse_fractions(self, weights: Sequence[float]) -> None:
        """A count is whole, and a sum of weights soon exceeds 1. An accuracy does neither."""
        if any(weight > 1 for weight in weights):
            self._pairs_are_weighted_sums = True
        fractions = [weight for weight in weights if 0 < weight < 1]
        if fractions and not self._pairs_are_weighted_sums:
            raise DistcoreError(
                f"a pair from loss_fn is (sum, weight), but its second value is {fractions[0]:.3g}, which looks like a "
                f"metric; return the loss alone, and {_REPORT_METRICS}. If it is a weight, multiply both values by 100"
            )

    def _is_one_number(self, value: Any) -> bool:
        return self._backend.is_tensor(value) and math.prod(value.shape) == 1

    def _describe(self, value: Any) -> str:
        return f"the shape {tuple(value.shape)}" if self._backend.is_tensor(value) else type(value).__name__


class Predictions(Losses[Tensor]):
    """Stands in for a backend's losses during ``predict``, and keeps the function's results."""

    are_predictions = True

    def __init__(self, backend: LossBackend[Tensor], plan: Plan, function: Callable[..., object]) -> None:
        super().__init__(backend, plan, function)
        #: Each real micro-batch's result, under its key.
        self.results: dict[object, object] = {}

    def count(self, result: Any, micro: MicroBatch | None = None, *, share: int = 1) -> Tensor:
        if micro is not None and not micro.is_filler:
            self.results[micro.key] = result
        zero: Tensor = self._backend.as_scalar(0.0)
        return zero

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Only a step's values are reported."""


def _add(sums: LossSums, term: _Term, value: float, weight: float, other_count: float) -> None:
    sums.samples += term.samples
    sums.weight += weight
    if term.kind == "sum over samples":
        sums.summed_losses += 1
    elif value and weight:
        sums.averaged_losses += 1
    if term.kind in ("weighted sum", "sum over samples"):
        sums.total += value
        return
    if term.kind == "mean over samples":
        sums.weight_in_samples += weight
    else:
        sums.weight_beyond_samples += abs(weight - term.share)
    if weight:  # the mean over no labels is NaN
        sums.total += value * weight
        sums.other_counts += other_count
        sums.other_squares += other_count**2 / weight
