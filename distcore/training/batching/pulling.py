"""Pull a stream's samples, and collate them. This runs in the loader's workers, where there are any."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsInt

from distcore.training.batching import content, copies
from distcore.training.batching.collating import Collator
from distcore.training.batching.content import Sketch
from distcore.training.batching.division import Division
from distcore.training.batching.drawing import Drawing
from distcore.training.batching.fetching import Sealed
from distcore.training.batching.loaders import DatasetStandIn, Loaders, restoring
from distcore.training.batching.position import Mark, StreamPlace
from distcore.training.batching.splitting import Form, arrays_in, edges_of, first_size, split
from distcore.training.randomness import Seeds

#: Copying a stream's state may take this many seconds, and beyond that, this share of the CPU time.
_FREE_SECONDS = 0.005
_SHARE_OF_TIME = 0.005


class Pulled(NamedTuple):
    """What comes with each of a stream's batches."""

    worker: int
    #: The worker's mark just after the batch.
    mark: Mark
    forms: list[Form]
    #: The samples that were pulled for it: with a split stream, those of all ranks.
    samples: int
    #: It tells this batch from others, on any number of ranks.
    digest: SupportsInt
    #: The batch's samples, if it is among the worker's first.
    sketches: list[Sketch]


@dataclass(kw_only=True)
class Puller:
    """Reads one epoch of a stream from a place."""

    loaders: Loaders
    collator: Collator
    division: Division
    seeds: Seeds
    place: StreamPlace
    #: Whether every rank reads the same stream, and keeps its share of each batch.
    is_split: bool
    drop_last: bool
    wants_whole: bool
    #: Whether to give each sample's digest in place of a batch.
    is_searching: bool = False
    #: The generators that the readers' openings leave in different states. With None, each first yields its opening.
    differing: Collection[int] | None = ()

    def __call__(self, stream: Any) -> Iterator[list[object]]:
        worker = self.loaders.worker_number() or 0
        mark = self.place.marks.get(worker, Mark())
        if mark.has_ended:
            return
        if worker < self.place.next_worker:
            yield [[], Sealed(None)]  # a loader always starts with worker 0, so those before the next skip a turn
        if mark.state is not None:
            stream.load_state_dict(pickle.loads(mark.state))
        size = self.place.batch_size or 1
        reader = worker if self.is_split else f"{worker}/{self.division.data_rank}"
        has_other_ranks = self.division.data_ranks > 1 and not self.is_split
        drawing = Drawing(stream, self.seeds, is_only_reader=self.place.workers <= 1 and not has_other_ranks)
        if not mark.batches_before_state:
            with restoring(self.seeds, self.loaders):
                opening = drawing.open()
            if self.differing is None:
                yield [[], Sealed(opening)]
            drawing.share(self.differing or ())
        states = _StateCopier(stream)
        for number in itertools.count(mark.batches_before_state):
            with restoring(self.seeds, self.loaders):
                taken = drawing.take(size, f"{reader}/{number}")
                is_short = len(taken) < size
                if not taken or (is_short and self.drop_last):
                    return
                if number < mark.batches:
                    continue
                # A short batch has run the stream out, which may have reset the stream's state.
                state = None if is_short or drawing.shares_numbers else states.copy_if_cheap()
                if state is None:
                    mark = Mark(number + 1, mark.state, mark.batches_before_state, is_short)
                else:
                    mark = Mark(number + 1, state, number + 1)
                item = self._item(taken, worker, mark)
            yield item

    def _item(self, taken: list[Any], worker: int, mark: Mark) -> list[object]:
        if self.is_searching:
            return [[], Sealed([content.digest(sample) for sample in taken])]
        digest: SupportsInt = content.LazyDigest(taken[0], taken[-1])
        is_early = (mark.batches - 1) * len(taken) < copies.ENOUGH
        sketches = [content.sketch(sample) for sample in taken[: copies.ENOUGH]] if is_early else []
        samples = len(taken)
        if self.place.batch_size is None:
            loaded, samples = self._converted(taken[0])
            digest = int(digest)  # the script gets this very item, and may change it
        else:
            loaded = self._collated(taken, worker, mark)
        pulled = Pulled(worker, mark, [form for _, form in loaded], samples, digest, sketches)
        return [[batch for batch, _ in loaded], Sealed(pulled)]

    def _collated(self, taken: list[Any], worker: int, mark: Mark) -> list[tuple[object, Form]]:
        if self.is_split:
            return self._collated_share(taken, f"collating/{worker}/{mark.batches}")
        sizes = self.division.sizes_in(len(taken))
        if self.wants_whole:
            return [self.collator(taken, len(taken), will_be_split=len(sizes) > 1)]
        return [self.collator(taken[start:stop], stop - start) for start, stop in edges_of(sizes)]

    def _collated_share(self, taken: list[Any], place: str) -> list[tuple[object, Form]]:
        """Every rank has pulled the whole batch with the same numbers, so each micro-batch now gets its own."""
        share = self.division.share_of(len(taken))
        own = taken[share.start : share.stop]
        if self.wants_whole and not own:
            example, _ = self.collator(taken[:1], 1)
            return [(example, Form(0, is_by_sample=False))]
        parts = [len(own)] if self.wants_whole else share.sizes
        loaded = []
        for number, (start, stop) in enumerate(edges_of(parts), share.first):
            self.seeds.start(f"{place}/{number}")
            loaded.append(self.collator(own[start:stop], stop - start, will_be_split=len(parts) < len(share.sizes)))
        return loaded

    def _converted(self, item: object) -> tuple[list[tuple[object, Form]], int]:
        """The stream has made this batch itself, so only its first dimension can tell how many samples it has."""
        batch = self.collator.function(item)
        arrays = arrays_in(batch)
        rows = int(arrays[0].shape[0]) if arrays else 1
        if not self.is_split or batch is None:
            return [(batch, Form(rows, bool(arrays), first_size(arrays)))], rows
        share = self.division.share_of(rows)
        if not share.sizes:
            return [(batch, Form(0, is_by_sample=False))], rows
        (own,) = split([batch], [share.start, share.stop - share.start, rows - share.stop])[1]
        return [(own, Form(share.stop - share.start))], rows


class _StateCopier:
    """Some streams take longer to copy their state than to give a batch, so it is copied only now and then."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._is_possible = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
        self._started = time.process_time()
        self._spent = 0.0

    def copy_if_cheap(self) -> bytes | None:
        allowed = _FREE_SECONDS + _SHARE_OF_TIME * (time.process_time() - self._started)
        if not self._is_possible or self._spent > allowed:
            return None
        before = time.thread_time()
        state = pickle.dumps(self._stream.state_dict())
        self._spent += time.thread_time() - before
        return state


class Pulling(DatasetStandIn):
    """The stream that the loader sees, in which each item is a whole batch."""

    _puller: Puller

    def __init__(self, stream: object, puller: Puller) -> None:
        super().__init__(stream)
        vars(self)["_puller"] = puller

    def __iter__(self) -> Iterator[list[object]]:
        return self._puller(self._dataset)


def unchanged(item: object) -> object:
    """The loader's own collate function."""
    return item
