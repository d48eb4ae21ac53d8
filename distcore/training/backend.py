"""What a plugin implements to give its framework an Engine."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, Literal, SupportsFloat, TypeVar

from distcore.errors import DistcoreWarning
from distcore.training import micro_batches
from distcore.training.batching.loaders import Loaders
from distcore.training.checkpoint.hooks import CheckpointHooks
from distcore.training.losses import Losses, Mean
from distcore.training.metrics import peak_resident_bytes
from distcore.training.micro_batches import MicroBatch
from distcore.training.optimizers import require_one, sort_optimizers
from distcore.training.randomness import PassSeeds, RandomGenerator, Seeds
from distcore.training.together import together
from distcore.training.workers import Workers

Model = TypeVar("Model")
Optimizer = TypeVar("Optimizer")
Tensor = TypeVar("Tensor")
T = TypeVar("T")


class Backend(CheckpointHooks, Generic[Model, Optimizer, Tensor]):
    """The methods through which an ``Engine`` drives a framework. Scripts have no need of them.

    A step calls ``begin_step``, ``run_micro_batches``, ``sum_step``, ``apply_gradients`` and ``step_scheduler``, in
    that order. In a loop that a script drives by hand, ``add_gradients`` takes the place of ``run_micro_batches``.
    """

    #: The model's method that ends eval mode, for a message.
    train_mode_method: ClassVar[str] = "train"
    #: Whether a step refuses more samples than the config gives a data rank.
    limits_share: ClassVar[bool] = True
    #: Whether ``make_optimizer`` may return more than one optimizer, and more than one scheduler.
    steps_several_optimizers: ClassVar[bool] = False
    #: Whether tensors have values that can be checked. In a rehearsal they have only shapes.
    has_values: ClassVar[bool] = True
    #: The framework's data loader.
    loaders: ClassVar[Loaders]
    #: Whether it has the hooks for the Engine's check: ``value_chunks``, ``weight_parts`` and ``note_gradient``.
    checks_itself: ClassVar[bool] = False
    #: In a step that the check watches, ``apply_gradients`` calls it for each part of a parameter that has a gradient,
    #: with the name, the part, its clipped gradient, and its learning rate or None if it is in no optimizer.
    note_gradient: Callable[[str, Tensor, Tensor, float | None], None] | None = None
    #: The user's model, under its own names.
    model: Model
    #: The framework's own training object, where it has one.
    native: Any = None

    def __init__(self, strategy: Workers, loss_fn: Callable[..., object] | None) -> None:
        strategy.require_setup("an engine")
        #: The Strategy that made it. A subclass declares which class of Strategy that is.
        self.strategy = strategy
        #: Calls the loss function, and weighs its results.
        self.losses: Losses[Tensor] = Losses(self, strategy.plan, loss_fn)
        #: The optimizers that ``make_optimizer`` returned. An Engine that is for inference only has none.
        self.optimizers: list[Optimizer] = []
        #: The learning rate schedulers that it returned.
        self.schedulers: list[Any] = []
        #: The random numbers of the passes that are under way.
        self.seeds = PassSeeds(Seeds())
        self._warnings_given: set[str] = set()

    @property
    def optimizer(self) -> Optimizer | None:
        """The first of ``optimizers``, if there is one."""
        return self.optimizers[0] if self.optimizers else None

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self.optimizers[:1] = [] if optimizer is None else [optimizer]

    @property
    def scheduler(self) -> Any:
        """The first of ``schedulers``, if there is one."""
        return self.schedulers[0] if self.schedulers else None

    @scheduler.setter
    def scheduler(self, scheduler: object) -> None:
        self.schedulers[:1] = [] if scheduler is None else [scheduler]

    # Tensors

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Whether ``value`` is a tensor: it then has ``ndim`` and ``shape``, and can be sliced and multiplied."""

    @abstractmethod
    def as_scalar(self, value: Tensor | float) -> Tensor:
        """A number or a one-element tensor as a tensor with no dimensions, in fp32 or wider, with its gradient."""

    @abstractmethod
    def detach(self, tensor: Tensor) -> Tensor:
        """The whole tensor, without its gradient."""

    def to_device(self, tensor: Tensor) -> Tensor:
        """The tensor on this rank's device."""
        return tensor

    def object_to_device(self, value: Any) -> object:
        """A part of a batch that is no tensor but has a ``to`` method, such as a graph, on this rank's device."""
        return value

    def to_host(self, tensor: Tensor) -> Tensor:
        """A copy in host memory, which can be pickled and sent to another rank."""
        return tensor

    def start_reading(self, scalars: Sequence[SupportsFloat]) -> Callable[[], Sequence[float]]:
        """Begin to copy numbers and one-number tensors to the host. Return a function that waits for them."""
        return lambda: [float(scalar) for scalar in scalars]

    # Losses

    def inspect_mean(self, loss: Tensor, micro: MicroBatch) -> Mean:
        """What is known of a mean that the loss function has returned, without waiting for the device."""
        return Mean()

    def reduction_of(self, loss: Tensor) -> Literal["mean", "sum"] | None:
        """How a loss was reduced to one number, where the framework's graph shows it."""
        return None

    @property
    def ranks_per_loss(self) -> int:
        """The number of ranks that compute the same loss for a micro-batch."""
        return self.strategy.plan.parallel.model_parallel

    # Training

    @abstractmethod
    def build(self, model: Model | Callable[[], Model], make_optimizer: Callable[[Model], Any] | None) -> None:
        """Set ``model``, with rank 0's weights and laid out as the plan says, and call ``set_optimizers``."""

    def set_optimizers(self, made: object, is_optimizer: Callable[[object], bool]) -> None:
        """Set ``optimizers`` and ``schedulers`` from what ``make_optimizer`` has returned, or refuse it."""
        self.optimizers, self.schedulers = sort_optimizers(made, is_optimizer)
        if not self.steps_several_optimizers:
            require_one(self.strategy.name, "optimizer", self.optimizers)
            require_one(self.strategy.name, "scheduler", self.schedulers)

    @property
    def needs_fillers(self) -> bool:
        """Whether every rank must run the same number of passes, because each pass holds collectives."""
        return True

    def is_in_eval_mode(self) -> bool:
        """Whether the whole model is in eval mode. It is asked at every step."""
        return False

    def begin_step(self) -> None:
        """Drop any gradients that other backward passes have left, and catch up with what the script has changed."""

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        """Run every micro-batch of a step; or, forward only, up to ``micro_batch_num`` of an evaluation."""
        for micro in micro_batches:
            with self.autocast():
                loss = self.losses.of(self.model, micro)
            if is_training:
                self.add_gradients(loss)

    def call_function(self, function: Callable[..., object], model: object, micro: MicroBatch) -> object:
        """Call the user's loss or prediction function. A backend can keep a filler from it here."""
        values = micro_batches.map_tensors(self._move, micro.values, self._is_movable)
        return self.seeds.call(micro.number, function, model, *values)

    def _is_movable(self, value: object) -> bool:
        return self.is_tensor(value) or (hasattr(value, "to") and not isinstance(value, Mapping))

    def _move(self, value: Any) -> object:
        if self.is_tensor(value):
            return self.to_device(value)
        moved = self.object_to_device(value)
        return value if moved is None else moved  # some objects move in place

    @abstractmethod
    def add_gradients(self, loss: Tensor) -> None:
        """Add to the gradients, which must be averaged over the data ranks by the time that they are applied."""

    def sum_step(self, values: Sequence[float]) -> Sequence[float]:
        """``sum_over_ranks``, once in each step, after its passes. The backend can add numbers with ``sum_groups``.

        ``values`` begins with this rank's summed loss, its weight and its samples.
        """
        return self.sum_over_ranks(values)

    @abstractmethod
    def apply_gradients(self, scale: float) -> SupportsFloat:
        """Multiply the gradients by ``scale``, clip, apply and clear them, and return their norm before clipping.

        Where the norm is not finite, every rank must leave the weights and the optimizer as they were. A norm that is
        not a float lets the host go on without the device. It is converted only when it is needed, by which time the
        scheduler has stepped: the conversion must undo that if the update was skipped.
        """

    def learning_rate(self) -> float | None:
        """The rate of the next update, for the log: that of the first group, where there are several."""
        return None

    def keep_buffers(self) -> None:
        """Copy what a forward pass may change in the model, such as batch normalisation's statistics."""

    def restore_buffers(self, norm: SupportsFloat) -> None:
        """Put that copy back, if there is one, unless the update's ``norm`` is finite. Then forget the copy."""

    def step_scheduler(self) -> None:
        """Advance each of ``schedulers`` after an update."""
        for scheduler in self.schedulers:
            scheduler.step()

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass in the config's precision."""
        return nullcontext()

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """A context in which the model is in eval mode and records no gradients. Leaving it restores each mode."""

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        """Each number added up over every rank. It runs at every step, so a backend may have a faster way."""
        return self.strategy.sum_over_ranks(values)

    def from_last_stage(self, value: T) -> T:
        """In a pipeline, the value that the last stage of this rank's own pipeline has passed."""
        own_rank = self.strategy.environment.global_rank
        stages = next(ranks for ranks in self.strategy.plan.layout.groups("pipeline") if own_rank in ranks)
        return self.strategy.all_gather(value)[stages[-1]]

    def peak_memory(self) -> int:
        """The most bytes that this rank has held on its device."""
        return peak_resident_bytes()

    # The Engine's check

    def value_chunks(self, tensor: Tensor) -> Iterable[Any]:
        """This rank's elements of a tensor in order, as small float64 vectors of the framework's or NumPy's."""
        return ()

    def weight_parts(self) -> Iterable[tuple[str, str, Tensor]]:
        """For each trainable parameter that this rank holds: its name, a label, and this rank's part of it.

        The label says which ranks hold copies: all that use a label list the same parts under it.
        """
        return ()

    def has_optimizer_state(self) -> bool:
        """Whether this rank's optimizers have gathered statistics, for which one may wait before it moves a weight."""
        return False

    # Data

    def random_generators(self) -> Mapping[str, RandomGenerator]:
        """The generators to save, by name. A backend adds its framework's."""
        return RandomGenerator.standard()

    # Helpers

    def map_tensors(self, function: Callable[[Tensor], object], value: T) -> T:
        """A copy of a nest of tuples, lists, mappings and dataclasses, with ``function`` applied to each tensor."""
        mapped: T = micro_batches.map_tensors(function, value, self.is_tensor)
        return mapped

    def tensors_in(self, value: object) -> list[Tensor]:
        """The tensors in such a nest, in order."""
        return micro_batches.tensors_in(value, self.is_tensor)

    def together(self, action: str) -> AbstractContextManager[None]:
        """A block that ends in a barrier, where any rank's failure is raised on all as "cannot ``action``"."""
        return together(self.strategy, action)

    def warn_once(self, message: str) -> None:
        """Issue a DistcoreWarning on the main rank, unless this Engine has already issued it."""
        if message not in self._warnings_given and self.strategy.is_main:
            self._warnings_given.add(message)
            warnings.warn(message, DistcoreWarning, stacklevel=3)


AnyBackend = Backend[Any, Any, Any]
