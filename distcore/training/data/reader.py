"""What ``engine.batches`` runs: it yields batches, and keeps the position that training has reached."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from distcore.errors import ConfigError, DistcoreError
from distcore.findings import Finding
from distcore.training.data.indexed import read_indexed
from distcore.training.data.order import IndexBatches
from distcore.training.data.position import Item, Position
from distcore.training.data.streams import Stream
from distcore.training.lockstep import AnyEngine
from distcore.training.metrics import StepTimer

_OWN_STREAM = "a stream for each data rank"
#: From the position to start at, and the epoch to stop before, to the batches.
Source = Callable[[Position, int], Iterator[Item]]
#: A position, as a dict, for the description of each dataset.
State = Mapping[str, Mapping[str, Any]]
_READERS: weakref.WeakSet[DataReader] = weakref.WeakSet()


class DataReader:
    """A position moves only when the weights are updated, so a batch that was read and not trained on comes again."""

    def __init__(self, engine: AnyEngine, timer: StepTimer) -> None:
        self._engine = engine
        self._timer = timer
        #: The position in each dataset, under a description of the dataset and its order.
        self._positions: dict[str, Position] = {}
        #: The epochs that finished calls of ``batches`` have covered. The next call's epochs follow those.
        self._epochs_covered: dict[str, int] = {}
        #: For each running iteration, its dataset and the batch that the script now holds.
        self._held: dict[object, tuple[str, Item]] = {}
        #: The datasets of the loaded checkpoint that the script has not asked for yet.
        self._unclaimed: set[str] = set()
        #: The number of data ranks that saved the positions, where this job has another.
        self._other_world: int | None = None
        self._loads = 0
        self._is_evaluating = False
        _READERS.add(self)

    def current_items(self) -> list[Item]:
        """The batches that the script now holds. One Engine's batches may feed another, as in a GAN."""
        readers = (
            [self] if self._held else [each for each in _READERS if each._engine.strategy is self._engine.strategy]
        )
        return [item for reader in readers for _, item in reader._held.values()]

    def mark_trained(self) -> None:
        for name, item in self._held.values():
            if name not in self._positions and self._unclaimed:
                self._engine.warn_once(
                    f"the checkpoint has a position in {min(self._unclaimed)}, but this job trains on {name}, "
                    "and so starts at its beginning; use the same dataset, shuffle and seed to go on from there"
                )
            self._positions[name] = item.after
            self._other_world = None if name.startswith(_OWN_STREAM) else self._other_world

    def state(self) -> State:
        return {name: position._asdict() for name, position in self._positions.items()}

    def restore(self, by_data_rank: Mapping[int | None, State], saved_data_ranks: int) -> None:
        state = by_data_rank.get(self._engine.strategy.data_rank) or next(iter(by_data_rank.values()), {})
        self._positions = {name: Position(**position) for name, position in state.items()}
        self._unclaimed = set(state)
        is_same_world = saved_data_ranks == self._engine.strategy.plan.layout.size("data")
        self._other_world = None if is_same_world else saved_data_ranks
        self._epochs_covered.clear()
        self._held.clear()
        self._loads += 1

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """An evaluation reads its dataset whole, even one that training is in the middle of."""
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False

    def batches(self, dataset: Any, epochs: int, shuffle: bool, seed: int, options: dict[str, Any]) -> Iterator[Any]:
        engine = self._engine
        strategy = self._engine.strategy
        global_size = strategy.plan.batch.global_size
        data_ranks = strategy.plan.layout.size("data")
        is_stream = engine.is_stream(dataset)
        drop_last = bool(options.pop("drop_last", False))
        is_split = bool(options.pop("split_stream", False))
        is_batched = is_stream and options.get("batch_size", 0) is None
        for option in sorted(options.keys() & {"sampler", "batch_sampler", *([] if is_batched else ["batch_size"])}):
            _refuse(option, "batches() chooses the samples of each batch", "remove it, and set batch.global_size")
        if global_size is None and not is_batched:
            _refuse("batch.global_size", "batches() needs the batch size", "set batch.global_size in the config")
        if is_stream:
            options.pop("batch_size", None)
            stream = Stream(
                engine=engine,
                dataset=dataset,
                batch_size=None if is_batched else (global_size or 0) // (1 if is_split else data_ranks),
                is_split=is_split,
                drop_last=drop_last,
                seed=seed,
                options=options,
            )
            name = f"one stream in batches of {stream.batch_size}" if is_split else _OWN_STREAM
            return self._iterate(f"{name}, with seed {seed}" if seed else name, epochs, stream.read)

        def read(start: Position, end_epoch: int) -> Iterator[Item]:
            order = IndexBatches(
                size=len(dataset),
                shuffle=shuffle,
                seed=seed,
                global_size=global_size or 0,
                drop_last=drop_last,
                data_rank=strategy.data_rank or 0,
                data_ranks=data_ranks,
                epochs=range(start.epoch, end_epoch),
                offset=start.offset,
            )
            return read_indexed(engine, dataset, order, options)

        return self._iterate(
            f"{len(dataset)} samples {f'shuffled with seed {seed}' if shuffle else 'in order'}", epochs, read
        )

    def _iterate(self, name: str, epochs: int, read: Source) -> Iterator[Any]:
        if self._is_evaluating:
            yield from (item.batch for item in read(Position(), epochs))
            return
        name = self._unused_name(name)
        end_epoch = self._epochs_covered.get(name, 0) + epochs
        iteration = object()
        loads = None
        try:
            while loads != self._loads:  # a load() inside the script's loop goes back to the checkpoint's position
                loads = self._loads
                start = self._start_of(name, end_epoch)
                asked = time.perf_counter()
                for item in read(start, end_epoch):
                    self._timer.waited_since(asked)
                    self._held[iteration] = name, item
                    yield item.batch
                    if loads != self._loads:
                        break
                    asked = time.perf_counter()
        finally:
            was_empty = self._held.pop(iteration, None) is None
        # An iteration that trained on nothing, such as the script's own validation, leaves no trace.
        if name in self._positions and (was_empty or self._positions[name] is not start):
            self._epochs_covered[name] = end_epoch
            if self._positions[name].epoch < end_epoch:
                self._positions[name] = Position(end_epoch)

    def _unused_name(self, description: str) -> str:
        """Datasets that are read at the same time, as by ``zip`` or a nested loop, need positions of their own."""
        in_use = {name for name, _ in self._held.values()}
        names = itertools.chain([description], (f"{description} (number {number})" for number in itertools.count(2)))
        return next(name for name in names if name not in in_use)

    def _start_of(self, name: str, end_epoch: int) -> Position:
        start = self._positions.get(name, Position())
        data_ranks = self._engine.strategy.plan.layout.size("data")
        is_under_way = start.epoch < end_epoch and (start.offset or start.is_exhausted)
        if name.startswith(_OWN_STREAM) and is_under_way and self._other_world:
            raise DistcoreError(
                f"the checkpoint holds the positions of {self._other_world} streams, one for each data rank, and "
                f"this job has {data_ranks} data ranks; resume with {self._other_world}. "
                "A job that passes split_stream=True to batches() can resume on any number"
            )
        self._unclaimed.discard(name)
        return start


def _refuse(key: str, message: str, hint: str) -> NoReturn:
    raise ConfigError(Finding.error("invalid-value", key, message, hint))
