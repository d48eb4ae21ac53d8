"""What ``engine.batches`` and ``engine.train`` read through, and the position that training has reached in each."""

from __future__ import annotations

import itertools
import pickle
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching import position as names
from distcore.training.batching.division import Division
from distcore.training.batching.items import Item, Note
from distcore.training.batching.position import Entry, Position
from distcore.training.batching.readings import Reading
from distcore.training.data import agreement
from distcore.training.data.counters import Counters
from distcore.training.data.indexed import IndexedSource
from distcore.training.data.request import Request
from distcore.training.data.source import Memories, Source
from distcore.training.data.streams import StreamSource
from distcore.training.metrics import StepTimer
from distcore.training.randomness import Seeds

#: What a checkpoint stores for one data rank: a record under each dataset's name.
State = Mapping[str, Mapping[str, Any]]


@dataclass
class Call:
    """One call's stretch of a dataset."""

    source: Source
    name: str
    start: Position
    end_epoch: int
    other_world: int | None
    counters: Mapping[str, int]
    #: Whether every batch has been read.
    has_ended: bool = False


class DataReader:
    """A position moves only when the weights are updated, so a batch that was read and not trained on comes again."""

    def __init__(self, backend: AnyBackend, division: Division, timer: StepTimer, seeds: Seeds) -> None:
        self._backend = backend
        self._division = division
        self._timer = timer
        #: The run's seeds, which a load replaces.
        self.seeds = seeds
        self._readings = backend.strategy._readings
        self._entries: dict[str, Entry] = {}
        self._memories = Memories()
        self._names_in_use: set[str] = set()
        self._counters = Counters(backend)
        self._loads = 0
        self._thread = threading.current_thread()

    def request(self, dataset: object, options: Mapping[str, Any]) -> Request:
        return Request.of(dataset, options, self._backend.loaders, self._backend.strategy.plan)

    # Checkpoints

    def state(self) -> State:
        return {name: entry.as_record() for name, entry in self._entries.items()}

    def restore(
        self,
        by_data_rank: Mapping[int | None, State],
        saved_data_ranks: int,
        extra: object,
        unpickler: type[pickle.Unpickler],
    ) -> None:
        state = by_data_rank.get(self._division.data_rank) or next(iter(by_data_rank.values()), {})
        self._entries = {name: Entry.from_record(record, unpickler) for name, record in state.items()}
        if saved_data_ranks != self._division.data_ranks:
            for entry in self._entries.values():
                entry.other_world = saved_data_ranks
        self._counters.note_extra(extra)
        self._loads += 1

    # Reading

    def _source(self, request: Request, seeds: Seeds, whole: bool) -> Source:
        kind = StreamSource if request.is_stream else IndexedSource
        return kind(self._backend, request, self._division, seeds.on_host(), self._memories, whole)

    def whole_pass(self, request: Request, epochs: int, seeds: Seeds, whole: bool) -> Iterator[Item]:
        """For an evaluation: the data from its start, which moves no position."""
        source = self._source(request, seeds.within("loading"), whole)
        first = request.epoch or 0
        with source.from_the_start():
            yield from source.read(Position(first), first + epochs, source.name)

    def begin(self, request: Request, epochs: int, whole: bool, is_total: bool = False) -> Call:
        """Work out where a call starts and ends. If ``is_total``, ``epochs`` includes those of earlier calls."""
        # Datasets that are read at the same time, as by zip(), must not draw the same numbers.
        source = self._source(request, self.seeds.within(f"loading/{len(self._names_in_use)}"), whole)
        free = {name: entry for name, entry in self._entries.items() if name not in self._names_in_use}
        name = source.recognise(free)
        if name is None:
            name = self._unused_name(source.name)
            self._inherit(source, name, free, request, epochs)
        entry = self._entries.get(name) or Entry(Position(), None, counters=self._counters.at_first_call())
        entry.is_claimed = True
        first = request.epoch
        if first is None:
            first = 0 if is_total else entry.epochs_covered
        end_epoch = first + epochs
        start = entry.position
        is_repeated = request.epoch is not None and start.epoch >= end_epoch and not entry.is_loaded
        if start.epoch < first or is_repeated:
            start = Position(first)
        if entry.is_loaded and request.epoch is None and epochs and not is_total:
            self._counters.check(entry, epochs, first)
        elif epochs and start.epoch >= end_epoch and is_total:
            self._backend.warn_once(
                f"train() ends at {epochs} epochs in all, which this data has had; leave out epochs= for one more"
            )
        if entry.is_loaded and not entry.is_certain and request.exact_resume and start.epoch < end_epoch:
            raise DistcoreError(f"{_READ_AHEAD}. To go on from this checkpoint, pass exact_resume=False")
        return Call(source, name, start, end_epoch, entry.other_world, entry.counters)

    def _unused_name(self, name: str) -> str:
        numbered = (names.NUMBERED.format(name=name, number=number) for number in itertools.count(2))
        taken = self._entries.keys() | self._names_in_use
        return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)

    def _inherit(self, source: Source, name: str, free: Mapping[str, Entry], request: Request, epochs: int) -> None:
        """A dataset that has grown since the checkpoint goes on from its position there."""
        grown = source.grown_from({name: entry for name, entry in free.items() if not entry.is_claimed})
        if grown is None:
            return
        old_name, position = grown
        if request.epoch is None and not position.offset and position.epoch >= epochs:
            raise DistcoreError(
                f"the dataset has grown since the checkpoint, which had finished {position.epoch} epochs of it; "
                "pass epoch= to say which epoch this call starts at, or another seed= to start it as new data"
            )
        self._entries[name] = replace(self._entries.pop(old_name), position=position, identity=source.identity())

    def read(self, call: Call, request: Request, whole: bool) -> Generator[tuple[Item, Reading], None, None]:
        """The call's batches. A ``load`` inside the script's loop goes back to the checkpoint's position."""
        while True:
            loads = self._loads
            with closing(self._read(call)) as items:
                for item in items:
                    yield item
                    if loads != self._loads:
                        break
                else:
                    return
            call = self.begin(replace(request, epoch=None), call.end_epoch, whole, is_total=True)

    def _read(self, call: Call) -> Generator[tuple[Item, Reading], None, None]:
        loads = self._loads

        def on_trained(reading: Reading, note: Note) -> None:
            if loads == self._loads:
                self._move(call, reading, note)

        reading = Reading(on_trained, is_resumed=call.start.is_under_way)
        self._names_in_use.add(call.name)
        self._readings.add(reading)
        try:
            asked = time.perf_counter()
            for number, item in enumerate(call.source.read(call.start, call.end_epoch, call.name, call.other_world)):
                if number < agreement.CHECKED_BATCHES:
                    agreement.require_one_batch_for_one_model(self._backend, item)
                self._timer.waited_since(asked)
                yield item, reading
                asked = time.perf_counter()
        finally:
            reading.is_running = False
            self._names_in_use.discard(call.name)
        call.has_ended = True
        # An iteration that trained on nothing, such as the script's own validation, leaves no trace.
        if call.name in self._entries and (reading.trained or not reading.count):
            self._finish(call, has_passed_all=not reading.reads_ahead)

    def _move(self, call: Call, reading: Reading, note: Note) -> None:
        entry = self._entries.get(call.name)
        if entry is None:
            self._warn_of_unclaimed()
            entry = self._entries[call.name] = Entry(note.after, None, counters=call.counters)
        if reading.steps == 1:
            entry.identity = call.source.identity()
            entry.end_epoch = call.end_epoch
            entry.is_loaded = False
            entry.other_world = None
        entry.position = note.after
        entry.is_certain = not reading.doubt
        if reading.doubt and reading.steps > 1:
            self._backend.warn_once(_READ_AHEAD)
        if call.has_ended:
            self._finish(call, has_passed_all=reading.trained == reading.count)

    def _finish(self, call: Call, has_passed_all: bool) -> None:
        entry = self._entries[call.name]
        entry.epochs_covered = call.end_epoch
        if has_passed_all and entry.position.epoch < call.end_epoch:
            entry.position = Position(call.end_epoch)

    def _warn_of_unclaimed(self) -> None:
        if any(not entry.is_claimed for entry in self._entries.values()):
            self._backend.warn_once(
                "this job trains on other data than the checkpoint has a position in, or in another order, and so "
                "starts at its beginning; use the same dataset, shuffle and seed to go on from there"
            )

    def batches(self, request: Request, epochs: int) -> Generator[Any, None, None]:
        """Each of this rank's shares, collated whole."""
        self._require_own_thread()
        if self._readings.is_evaluating:
            for item in self.whole_pass(request, epochs, self.seeds.within("evaluating"), whole=True):
                self._readings.evaluated = item.note
                yield item.batches[0]
            return
        call = self.begin(request, epochs, whole=True)
        for item, reading in self.read(call, request, whole=True):
            reading.hand_out(item.batches[0], item.note)
            yield item.batches[0]
            self._require_own_thread()

    def _require_own_thread(self) -> None:
        if threading.current_thread() is not self._thread:
            raise DistcoreError(
                "batches() seeds the generators and talks to the other ranks, so it cannot be read in a background "
                "thread; pass num_workers= and pin_memory=True to load ahead"
            )


_READ_AHEAD = (
    "the script reads batches() ahead of its steps and changes them on the way, so a checkpoint cannot tell which "
    "have been trained on; remove the prefetcher, and pass num_workers= and pin_memory=True"
)


class Batches(Iterator[Any]):
    """What ``engine.batches`` returns. ``evaluate`` and ``predict`` read one that is unread by its micro-batches."""

    def __init__(self, reader: DataReader, request: Request, epochs: int) -> None:
        self.reader = reader
        self.request = request
        self.epochs = epochs
        self.is_unread = True
        #: The global batches after which an evaluation stops, as a rehearsal's does.
        self.evaluated_at_most: int | None = None
        self._shares = reader.batches(request, epochs)

    def __next__(self) -> Any:
        self.is_unread = False
        return next(self._shares)

    def close(self) -> None:
        self.is_unread = False
        self._shares.close()
