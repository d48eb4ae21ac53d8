"""Follow a Trainer's way through a loader, and put the loader back at a point of that way.

Whether that has worked is never assumed: what was read has a checksum, and a resumed loader must arrive at the same.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from distcore_lightning.internals.fit_loop import LoaderProxy
from distcore_lightning.run_record import Bookmark
from distcore_lightning.trainer import randomness
from distcore_lightning.trainer.randomness import as_text

#: Of a stream's batch, the checksum covers so many values, and so many elements of each.
_SAMPLED_VALUES = 4
_SAMPLED_ELEMENTS = 16


class _Point(NamedTuple):
    offset: int
    checksum: int
    generators: list[randomness.States]


class TrackedLoader(LoaderProxy):
    """A loader of which nothing is known, such as a stream. It is put back by reading and dropping its batches."""

    def __init__(self, loader: Any, generators: randomness.Generators) -> None:
        super().__init__(loader)
        self._generators = generators
        self._batches: Iterator[Any] = iter(())
        self._point = _Point(0, 0, [])
        #: The points that a checkpoint may still need, by the number of the epoch's batches that came before.
        self._history: dict[int, _Point] = {}
        self._count = 0
        self._is_in_place = False
        #: Whether the next ``iter()`` begins an epoch, and not another cycle within one.
        self.is_new_epoch = False
        #: While set, it is empty. Lightning reads ahead before it says which epoch a resumed job is in.
        self.is_held_back = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": iter(())}

    def __iter__(self) -> TrackedLoader:
        if self._is_in_place:
            self._is_in_place = False
        elif self.is_held_back:
            self._batches = iter(())
        else:
            self._point = _Point(0, 0, [])
            self._batches = self._begin()
            if self.is_new_epoch or not self._count:
                self._restart_history(0)
        return self

    def __next__(self) -> Any:
        batch = self._read()
        offset, checksum, generators = self._point
        self._point = _Point(offset + 1, checksum + self._checksum_of(batch), generators)
        self._count += 1
        self._history[self._count] = self._point
        return batch

    def forget_before(self, batches: int) -> None:
        self._history = {count: point for count, point in self._history.items() if count >= batches}

    def bookmark(self, batches: int) -> Bookmark | None:
        """The place after so many of the epoch's batches, unless it has been forgotten."""
        has_ended_earlier = batches > self._count  # as the short loaders of a CombinedLoader do in the mode max_size
        point = self._point if has_ended_earlier else self._history.get(batches)
        if point is None:
            return None
        generators = [as_text(states) for states in point.generators]
        return Bookmark(offset=point.offset, checksum=point.checksum, generators=generators, state=None)

    def put_at(self, batches: int, offset: int, bookmark: Bookmark | None) -> int:
        """Have the next ``iter()`` go on after ``offset`` batches, and return their checksum.

        Args:
            batches: The number of the epoch's batches that have been trained on.
            offset: How many of them this loader has given since it was last begun.
            bookmark: What the checkpoint says of this loader, if anything.
        """
        self.is_held_back = False
        self._point = _Point(0, 0, [])
        checksum = self._skip(offset, bookmark)
        self._point = _Point(offset, checksum, self._point.generators)
        self._restart_history(batches)
        self._is_in_place = True
        return checksum

    def fullness(self) -> float:
        """The size of the last batch as a share of the loader's ``batch_size``, or 1 where that is not known."""
        return 1.0

    def has_fixed_order(self) -> bool:
        """Whether the loader is known to have begun without drawing from a generator."""
        return False

    def _restart_history(self, batches: int) -> None:
        self._count = batches
        self._history = {batches: self._point}

    def _iterate(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _begin(self) -> Iterator[Any]:
        """Workers get their seeds at ``iter()``. Without workers, the order is drawn at the first ``next()``."""
        self._point.generators.append(self._generators.capture())
        return self._iterate()

    def _read(self) -> Any:
        if len(self._point.generators) == 1:
            self._point.generators.append(self._generators.capture())
        return next(self._batches)

    def _checksum_of(self, batch: object) -> int:
        samples = list(itertools.islice(_samples_of(batch), _SAMPLED_VALUES))
        return zlib.crc32(repr(samples).encode())

    def _skip(self, offset: int, bookmark: Bookmark | None) -> int:
        stored = bookmark["generators"] if bookmark else []
        if stored:
            self._generators.restore(stored[0])
        self._batches = self._begin()
        if stored:
            self._generators.restore(stored[-1])
        checksum = 0
        for _ in range(offset):
            try:
                checksum += self._checksum_of(self._read())
            except StopIteration:
                break
        return checksum


class _WatchedSampler:
    """Stands in for a DataLoader's sampler of batches while the loader makes its iterator."""

    def __init__(self, sampler: Collection[Any], on_first_draw: Callable[[], None]) -> None:
        self._sampler = sampler
        self._on_first_draw = on_first_draw
        #: The indices of the batches that workers are loading ahead.
        self.unread: collections.deque[Any] = collections.deque()
        #: What is left of the sampler after skipping, for the next iteration.
        self.rest: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        rest = self.begin() if self.rest is None else self.rest
        self.rest = None
        for indices in rest:
            self.unread.append(indices)
            yield indices

    def begin(self) -> Iterator[Any]:
        self._on_first_draw()
        return iter(self._sampler)


class IndexedLoader(TrackedLoader):
    """A DataLoader over a dataset with indices. Only its sampler is run again, so no skipped sample is loaded."""

    def __init__(self, loader: DataLoader[Any], generators: randomness.Generators) -> None:
        super().__init__(loader, generators)
        self._attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._watched = _WatchedSampler(getattr(loader, self._attribute), self._note_generators)
        self._last_indices: Any = ()
        self._has_fixed_order = False

    def fullness(self) -> float:
        size = self.loader.batch_size
        return len(self._last_indices) / size if size and self._last_indices else 1.0

    def has_fixed_order(self) -> bool:
        return self._has_fixed_order

    def _note_generators(self) -> None:
        self._point.generators.append(self._generators.capture())

    def _begin(self) -> Iterator[Any]:
        attributes = vars(self.loader)  # DataLoader refuses a plain assignment
        original = attributes[self._attribute]
        attributes[self._attribute] = self._watched
        self._watched.unread.clear()
        try:
            return self._iterate()
        finally:
            attributes[self._attribute] = original

    def _read(self) -> Any:
        batch = next(self._batches)
        self._last_indices = self._watched.unread.popleft()
        return batch

    def _checksum_of(self, batch: object) -> int:
        return _checksum_of_indices(self._last_indices)

    def _skip(self, offset: int, bookmark: Bookmark | None) -> int:
        if bookmark and bookmark["generators"]:
            self._generators.restore(bookmark["generators"][0])
        rest = self._watched.begin()
        checksum = sum(map(_checksum_of_indices, itertools.islice(rest, offset)))
        self._has_fixed_order = as_text(self._point.generators[0]) == as_text(self._generators.capture())
        self._watched.rest = rest
        self._batches = self._begin()
        return checksum


class StatefulLoader(TrackedLoader):
    """A loader that has a ``state_dict`` of its own, as torchdata's does.

    Args:
        loader: The loader.
        generators: The job's generators.
        is_needed_later: Whether a checkpoint may ask for the state after so many batches once more have been read.
    """

    def __init__(self, loader: Any, generators: randomness.Generators, is_needed_later: Callable[[int], bool]) -> None:
        super().__init__(loader, generators)
        self._is_needed_later = is_needed_later
        self._states: dict[int, Any] = {}
        self._may_be_spent = False
        #: The state that it was resumed with at an epoch's end, until the next epoch begins.
        self._at_end: object = None

    def forget_before(self, batches: int) -> None:
        super().forget_before(batches)
        self._states = {count: state for count, state in self._states.items() if count >= batches}

    def bookmark(self, batches: int) -> Bookmark | None:
        if self._at_end is not None:
            state = self._at_end
        elif batches in self._states:
            state = self._states[batches]
        elif batches == self._count:
            state = self.loader.state_dict()
        else:
            return None
        return Bookmark(offset=batches, checksum=0, generators=[], state=state)

    def has_fixed_order(self) -> bool:
        return True

    def load_finished_epoch(self, state: object) -> None:
        """Take the state from an epoch's end, which some loaders carry into the next epoch, such as their shuffling."""
        self._at_end = copy.deepcopy(state)
        self.loader.load_state_dict(state)
        iter(self.loader)
        self._may_be_spent = True  # one that takes its state up only at the first next() will then have nothing left

    def _restart_history(self, batches: int) -> None:
        super()._restart_history(batches)
        self._states = {}
        self._at_end = None

    def _begin(self) -> Iterator[Any]:
        return self._iterate()

    def _read(self) -> Any:
        if self._is_needed_later(self._count):
            self._states[self._count] = copy.deepcopy(self.loader.state_dict())
        if self._may_be_spent:
            self._may_be_spent = False
            with contextlib.suppress(StopIteration):
                return next(self._batches)
            self._batches = self._begin()
        return next(self._batches)

    def _checksum_of(self, batch: object) -> int:
        return 0

    def _skip(self, offset: int, bookmark: Bookmark | None) -> int:
        if bookmark is None:
            return super()._skip(offset, None)
        self.loader.load_state_dict(bookmark["state"])
        self._batches = self._begin()
        return 0


def track(loader: object, generators: randomness.Generators, is_needed_later: Callable[[int], bool]) -> TrackedLoader:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulLoader(loader, generators, is_needed_later)
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return TrackedLoader(loader, generators)
    if type(loader).__iter__ is DataLoader.__iter__:  # a subclass with its own may not ask the sampler
        return IndexedLoader(loader, generators)
    return TrackedLoader(loader, generators)


def _checksum_of_indices(indices: Any) -> int:
    """A sum over the samples, and so the same however they are divided into batches and among the ranks."""
    if not isinstance(indices, list):
        indices = indices.reshape(-1).tolist() if hasattr(indices, "reshape") else [indices]
    try:
        numbers = list(map(operator.index, indices))
    except TypeError:
        numbers = [zlib.crc32(repr(list(_samples_of(key))).encode()) for key in indices]
    return len(numbers) + sum(numbers) + sum(map(operator.mul, numbers, numbers))


def _samples_of(value: Any) -> Iterator[object]:
    """A few of the elements of each array, number and text in a batch."""
    if isinstance(value, str | bytes):
        yield value[:256]
    elif isinstance(value, int | float):
        yield value
    elif isinstance(value, Mapping):
        yield from _samples_of(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _samples_of(inner)
    elif _is_plain_array(value):
        flat = value.reshape(-1)
        yield flat[:: (len(flat) // _SAMPLED_ELEMENTS) | 1].tolist()


def _is_plain_array(value: Any) -> bool:
    """Whether reading it is cheap and gives numbers. That of a tensor on a GPU would wait for the device."""
    if isinstance(value, torch.Tensor):
        return value.device.type == "cpu" and value.layout == torch.strided and not value.is_nested
    return type(value).__module__ == "numpy" and value.dtype.kind in "biufSU"
