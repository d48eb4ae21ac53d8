"""Load and collate an indexed dataset's samples. This runs in the loader's workers, where there are any."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distcore.training.batching import content
from distcore.training.batching.collating import Collator
from distcore.training.batching.loaders import DatasetStandIn, Loaders, restoring
from distcore.training.batching.splitting import Form, arrays_in, edges_of, first_size
from distcore.training.randomness import Seeds


@dataclass
class Sealed:
    """Carries a value through a loader, which would convert what it finds in lists, tuples and dicts."""

    value: Any


class Task(NamedTuple):
    """One rank's samples of a global batch."""

    #: Names the global batch, for its seeds.
    place: str
    first: int
    #: The size of each micro-batch. Where there is none, ``indices`` has a sample to make an empty batch of.
    sizes: list[int]
    indices: list[int]


@dataclass(frozen=True)
class Keys:
    """A batch sampler whose every batch is one key."""

    make_keys: Callable[[], Iterator[object]]
    length: int

    def __iter__(self) -> Iterator[list[Any]]:
        return ([key] for key in self.make_keys())

    def __len__(self) -> int:
        return self.length

    def __contains__(self, batch: object) -> bool:
        return any(batch == keys for keys in self)


def only(items: Sequence[object]) -> object:
    """The loader's own collate function, since one key loads everything."""
    return items[0]


class Fetching(DatasetStandIn):
    """The dataset that the loader sees, in which each key is a whole piece of work."""

    _work: Callable[[Any, Any], object]

    def __init__(self, dataset: object, work: Callable[[Any, Any], object]) -> None:
        super().__init__(dataset)
        vars(self)["_work"] = work

    def __getitem__(self, key: object) -> object:
        return self._work(self._dataset, key)

    def __len__(self) -> int:
        return len(self._dataset)


@dataclass(kw_only=True)
class TaskRunner:
    """Returns a task's batches and their forms."""

    loaders: Loaders
    collator: Collator
    seeds: Seeds
    wants_whole: bool
    #: False once ``__getitems__`` has returned a batch of its own, since two of those cannot be joined.
    _joins_samples: bool = True
    #: False once it is known that the dataset's samples must be loaded one by one.
    _collates_in_bulk: bool = True

    def __call__(self, dataset: Any, task: Task) -> list[object]:
        loaded = self._in_bulk(dataset, task)
        if not loaded:
            with restoring(self.seeds, self.loaders):
                loaded = self._by_sample(dataset, task)
        return [[batch for batch, _ in loaded], Sealed([form for _, form in loaded])]

    def _in_bulk(self, dataset: Any, task: Task) -> list[tuple[object, Form]]:
        if not (self._collates_in_bulk and self.collator.is_default and task.sizes):
            return []
        loaded: list[tuple[object, Form]] = []
        for start, stop in edges_of([len(task.indices)] if self.wants_whole else task.sizes):
            batch = self.loaders.collate_in_bulk(dataset, task.indices[start:stop])
            if batch is None:
                self._collates_in_bulk = False
                return []
            loaded.append((batch, Form(stop - start, elements=first_size(arrays_in(batch)))))
        return loaded

    def _by_sample(self, dataset: Any, task: Task) -> list[tuple[object, Form]]:
        if not self.wants_whole:
            return [self.collator(samples, size) for samples, size in self._micro_batches(dataset, task)]
        if task.sizes:
            samples = self._share(dataset, task)
            return [self.collator(samples, len(task.indices), will_be_split=len(task.sizes) > 1)]
        self.seeds.start(task.place)
        example, _ = self.collator(fetch(dataset, task.indices), 1)
        return [(example, Form(0, is_by_sample=False))]

    def _micro_batches(self, dataset: Any, task: Task) -> Iterator[tuple[Any, int]]:
        for number, (start, stop) in enumerate(edges_of(task.sizes), task.first):
            self.seeds.start(f"{task.place}/{number}")
            yield fetch(dataset, task.indices[start:stop]), stop - start

    def _share(self, dataset: Any, task: Task) -> Any:
        if self._joins_samples and len(task.sizes) > 1:
            share = []
            for samples, size in self._micro_batches(dataset, task):
                if not isinstance(samples, list) or len(samples) != size:
                    self._joins_samples = False
                    break
                share += samples
            else:
                return share
        self.seeds.start(f"{task.place}/{task.first}")
        return fetch(dataset, task.indices)


@dataclass(frozen=True)
class Prober:
    """Returns the digest of each field of a sample, which it loads with the same random numbers in every job."""

    loaders: Loaders
    seeds: Seeds

    def __call__(self, dataset: Any, index: int) -> list[object]:
        with restoring(self.seeds, self.loaders):
            self.seeds.start(index)
            return [Sealed([content.field_digest(field) for field in content.sketch(fetch(dataset, [index]))])]


def fetch(dataset: Any, indices: list[int]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
