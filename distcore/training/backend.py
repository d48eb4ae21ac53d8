"""The part of an Engine that a backend implements, and the helpers that it may call."""

from __future__ import annotations

import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Generic, SupportsFloat, TypeVar

from distcore.errors import DistcoreError, DistcoreWarning
from distcore.training import micro_batches
from distcore.training.losses import Losses
from distcore.training.metrics import peak_resident_bytes
from distcore.training.micro_batches import MicroBatch
from distcore.training.randomness import RandomGenerator
from distcore.training.together import together

if TYPE_CHECKING:
    from distcore.interfaces.strategy import Strategy
    from distcore.training.checkpoint.saving import BackgroundWrite

Model = TypeVar("Model")
Optimizer = TypeVar("Optimizer")
Tensor = TypeVar("Tensor")
T = TypeVar("T")


class EngineHooks(ABC, Generic[Model, Optimizer, Tensor]):
    """The methods through which ``Engine`` drives a framework. Scripts have no need of them."""

    #: The user's model, under its own names.
    model: Model
    #: What ``make_optimizer`` returned; None in an Engine that is for inference only.
    optimizer: Optimizer | None = None
    #: The learning rate scheduler, if there is one.
    scheduler: Any = None

    def __init__(self, strategy: Strategy, loss_fn: Callable[..., object] | None) -> None:
        #: The Strategy that made this Engine.
        self.strategy = strategy
        #: Calls the loss function, and weighs its results.
        self.losses = Losses(self, loss_fn)
        self._warnings_given: set[str] = set()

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

    def to_host(self, tensor: Tensor) -> Tensor:
        """A copy in host memory, which can be pickled and sent to another rank."""
        return tensor

    # Training

    @abstractmethod
    def build(self, model: Model | Callable[[], Model], make_optimizer: Callable[[Model], Any] | None) -> None:
        """Set ``model``, with rank 0's weights and laid out as the plan says, and ``optimizer`` and ``scheduler``."""

    @property
    def needs_fillers(self) -> bool:
        """Whether every rank must run the same number of passes, because each pass holds collectives."""
        return True

    def run_micro_batches(self, micro_batches: Sequence[MicroBatch], is_training: bool) -> None:
        """Run every micro-batch of a step; or, forward only, up to ``micro_batch_num`` of an evaluation."""
        for micro in micro_batches:
            with self.autocast():
                loss = self.losses.of(self.model, micro)
            if is_training:
                self.add_gradients(loss)

    def call_function(self, function: Callable[..., object], model: object, micro: MicroBatch) -> object:
        """Call the user's loss or prediction function. A backend can keep a filler from it here."""
        return function(model, *self.map_tensors(self.to_device, micro.values))

    @abstractmethod
    def add_gradients(self, loss: Tensor) -> None:
        """Add to the gradients, which must be averaged over the data ranks by the time that they are applied."""

    @abstractmethod
    def apply_gradients(self, scale: float) -> float:
        """Multiply the gradients by ``scale``, clip, apply and clear them, and return their norm before clipping.

        Where the norm is not finite, every rank must leave the weights and the optimizer as they were.
        """

    def finish_step(self) -> tuple[float, float, float, SupportsFloat]:
        """Apply the gradients. Return the global batch's summed loss, weight and samples, and the gradient's norm.

        Override it to keep the host from waiting for the device. A norm that is not a float is converted only when it
        is needed, by which time the scheduler has stepped: the conversion must undo that if the update was skipped.
        """
        total, weight, samples = self.global_sums()
        return total, weight, samples, self.apply_gradients(self.losses.expected / weight if weight else 0.0)

    def step_scheduler(self) -> None:
        """Advance ``scheduler``, which is not None, after an update."""
        self.scheduler.step()

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass in the config's precision."""
        return nullcontext()

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """A context in which the model is in eval mode and records no gradients. Leaving it restores each mode."""

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        """Each number added up over every rank. It runs at every step, so a backend may have a faster way."""
        return [sum(column) for column in zip(*self.strategy.all_gather(list(values)), strict=True)]

    def peak_memory(self) -> int:
        """The most bytes that this rank has held on its device."""
        return peak_resident_bytes()

    # Data

    def is_stream(self, dataset: object) -> bool:
        """Whether the dataset can only be iterated over, as against indexed."""
        return not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))

    @abstractmethod
    def indexed_loader(self, dataset: Any, indices: Collection[list[int]], seed: int, **options: Any) -> Iterable[Any]:
        """The framework's loader, which yields one collated batch for each list in ``indices``, in order.

        ``seed`` is for its workers. It must not draw from a global generator, or a resumed job would differ.
        """

    @abstractmethod
    def stream_loader(self, dataset: Any, batch_size: int | None, seed: int, **options: Any) -> Iterable[Any]:
        """The framework's loader over a stream. With no ``batch_size``, the stream's items are whole batches."""

    # Checkpoints

    @abstractmethod
    def write_state(self, folder: Path) -> Iterable[Path] | None:
        """Write the model, the optimizer and any loss scale into an empty folder that all ranks share.

        It may return the files that this rank wrote, so that this rank checksums them. The ranks divide up the rest.
        """

    def start_writing_state(self, folder: Path) -> BackgroundWrite | None:
        """Copy the state and write it in the background; None where the backend can only ``write_state``."""
        return None

    @abstractmethod
    def read_state(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        """Read it back, or refuse. The manifest has the saving job's world_size, parallel, layout and precision."""

    @abstractmethod
    def full_state(self) -> dict[str, Any]:
        """The whole model's state on the CPU under its own names, on the main rank; empty on the others."""

    @abstractmethod
    def write_export(self, path: Path) -> Path:
        """Write the weights for use without distcore, and return the file or folder. Every rank calls it."""

    def scheduler_state(self) -> object:
        """What to save of ``scheduler``, which is not None."""
        return self.scheduler.state_dict()

    def restore_scheduler(self, state: Any) -> None:
        """Restore what ``scheduler_state`` returned. It is called after ``read_state``."""
        self.scheduler.load_state_dict(state)

    def random_generators(self) -> Mapping[str, RandomGenerator]:
        """The generators to save, by name. A backend adds its framework's."""
        return RandomGenerator.standard()

    def write_record(self, record: Mapping[str, object], file: BinaryIO) -> None:
        """Serialise a rank's small state, which includes the script's ``extra`` and so may hold tensors."""
        pickle.dump(record, file)

    def read_record(self, file: BinaryIO) -> dict[str, Any]:
        """Read what ``write_record`` wrote."""
        return dict(pickle.load(file))

    # Helpers

    def map_tensors(self, function: Callable[[Tensor], object], value: T) -> T:
        """A copy of a nest of tuples, lists, mappings and dataclasses, with ``function`` applied to each tensor."""
        mapped: T = micro_batches.map_tensors(function, value, self.is_tensor)
        return mapped

    def tensors_in(self, value: object) -> list[Tensor]:
        """The tensors in such a nest, in order."""
        return micro_batches.tensors_in(value, self.is_tensor)

    def global_sums(self) -> tuple[float, float, float]:
        """The summed loss, the weight and the samples of all ranks since the last call. It is a collective."""
        total, weight, samples = self.sum_over_ranks(self.losses.take())
        copies = self.strategy.plan.parallel.model_parallel
        return total / copies, weight / copies, samples / copies

    def together(self, action: str) -> AbstractContextManager[None]:
        """A block that ends in a barrier, where any rank's failure is raised on all as "cannot ``action``"."""
        return together(self.strategy, action)

    def warn_once(self, message: str) -> None:
        """Issue a DistcoreWarning on the main rank, unless this Engine has already issued it."""
        if message not in self._warnings_given and self.strategy.is_main:
            self._warnings_given.add(message)
            warnings.warn(message, DistcoreWarning, stacklevel=3)

    def _require_optimizer(self, method: str) -> None:
        if self.optimizer is None:
            raise DistcoreError(f"{method} needs an optimizer, and this engine is for inference; pass make_optimizer")
