"""The framework's data loader, as the Engine needs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from distcore.errors import DistcoreError
from distcore.training.randomness import Seeds


class Loaders(ABC):
    """The part of a backend that loads data. Loader workers get a pickled copy, so it holds no state.

    The Engine chooses, seeds and collates the samples. The framework's loader runs that in its workers, and pins the
    result. ``options`` are the script's, such as ``num_workers``, with a ``collate_fn`` of the Engine's own.
    """

    #: The framework's data loader, which a script may pass by mistake for its dataset.
    loader_class: ClassVar[type]
    #: The framework's datasets that are iterated over, even where they have ``__getitem__``.
    stream_classes: ClassVar[tuple[type, ...]] = ()
    #: The framework's function that describes the calling worker, with its ``id``, or returns None outside one.
    get_worker_info: ClassVar[Callable[[], Any]]

    def is_stream(self, dataset: object) -> bool:
        """Whether the dataset can only be iterated over, as against indexed."""
        can_be_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        return isinstance(dataset, self.stream_classes) or not can_be_indexed

    def check_stream(self, dataset: Any, is_batched: bool, workers: int) -> None:
        """Refuse a stream that cannot be read like this. If it ``is_batched``, its items are whole batches."""
        if isinstance(dataset, self.loader_class):
            raise DistcoreError("the Engine makes the DataLoader; pass loader.dataset, and its options as keywords")

    def worker_number(self) -> int | None:
        """The number of the loader worker that calls it; None outside a worker."""
        worker = type(self).get_worker_info()
        return None if worker is None else int(worker.id)

    @abstractmethod
    def collate(self, samples: list[Any]) -> object:
        """The framework's default way to make a batch."""

    def collate_in_bulk(self, dataset: Any, indices: list[int]) -> object | None:
        """What ``collate`` would make of these samples, if that can be had at once and takes no random numbers."""
        return None

    @abstractmethod
    def convert(self, batch: object) -> object:
        """The framework's default way to make tensors of a stream's item that is a batch already."""

    @abstractmethod
    def indexed(self, dataset: Any, keys: Collection[list[Any]], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        """The framework's loader, with ``keys`` as its batch sampler.

        ``seed`` is for its workers. It must not draw from a global generator, or a resumed job would differ.
        """

    @abstractmethod
    def stream(self, items: Iterable[Any], seed: int, options: dict[str, Any]) -> Iterable[Any]:
        """The framework's loader, in which each worker iterates over ``items``, and nothing is batched."""


class DatasetStandIn:
    """Takes a dataset's place in a loader. A ``worker_init_fn`` still reaches the dataset's attributes through it."""

    _dataset: Any

    def __init__(self, dataset: object) -> None:
        vars(self)["_dataset"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


class StreamStandIn(DatasetStandIn):
    """Iterates over the stream that it is given. A backend mixes it with its framework's class for streams."""

    def __iter__(self) -> Iterator[Any]:
        items: Iterable[Any] = self._dataset
        return iter(items)


def restoring(seeds: Seeds, loaders: Loaders) -> AbstractContextManager[None]:
    """A block that leaves the script's generators as they were. A worker's are not the script's."""
    return seeds.remembered() if loaders.worker_number() is None else nullcontext()
