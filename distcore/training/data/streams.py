"""The batches of a dataset that can only be iterated over."""

from __future__ import annotations

import copy
import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distcore.errors import DistcoreError
from distcore.supervision import rank
from distcore.training.batching import content, copies
from distcore.training.batching import position as names
from distcore.training.batching.copies import Likeness
from distcore.training.batching.drawing import differing_generators
from distcore.training.batching.items import Item, Note, Outlook
from distcore.training.batching.position import Entry, Position, StreamPlace
from distcore.training.batching.pulling import Puller, Pulling, unchanged
from distcore.training.batching.splitting import Form, emptied
from distcore.training.data.open_stream import OpenStream
from distcore.training.data.source import Memory, Source, has_name
from distcore.training.lockstep import borrow
from distcore.training.randomness import Seeds
from distcore.training.sums import sum_groups

#: How far to look for a sample that the stream began with, to tell another order from other data.
_SEARCHED_SAMPLES = 10_000
_BATCHES_AHEAD = 64
_SECONDS_AHEAD = 0.05
_INEXACT = "pass exact_resume=False, if it may repeat and skip samples, as an endless stream may"


def _differing_in(identity: Mapping[str, Any] | None) -> Sequence[int]:
    return identity.get("differing", ()) if identity else ()


class StreamSource(Source):
    """Each data rank reads a stream of its own; or with ``split_stream``, all read the same and keep their shares."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        request = self._request
        self._stream = request.dataset
        self._is_split = request.split_stream
        self._batch_size = self._strategy.plan.batch.global_size if self._is_split else self._division.full_share
        if request.is_batched:
            self._batch_size = None
        self.name = names.SPLIT_STREAM.format(size=self._batch_size) if self._is_split else names.OWN_STREAM
        if request.seed:
            self.name = names.WITH_SEED.format(name=self.name, seed=request.seed)
        self._is_whole = self._wants_whole or request.is_batched
        self._kind = type(self._stream).__qualname__
        self._can_start_again = not isinstance(self._stream, Iterator)
        self._memory = self._memories.of(self._stream)
        if self._memory.first_state is None and hasattr(self._stream, "load_state_dict"):
            self._memory.first_state = pickle.dumps(self._stream.state_dict())
        #: A pass that was opened to look at the stream, of which nothing has been taken.
        self._spare: OpenStream | None = None
        #: The generators that the stream's readers leave in different states as they open it.
        self._differing = _differing_in(self._memory.identity)

    # Which data it is

    def identity(self) -> Mapping[str, Any] | None:
        return self._memory.identity

    def recognise(self, entries: Mapping[str, Entry]) -> str | None:
        candidates = {name: entry for name, entry in entries.items() if has_name(name, self.name)}
        if not candidates:
            return None
        known = [name for name, entry in candidates.items() if entry.identity is self._memory.identity is not None]
        if not self._is_true_everywhere(not known):
            return self._strategy.broadcast(next(iter(known), None))
        for is_the_same in (self._is_the_same, self._may_be_the_same):
            for name, entry in candidates.items():
                self._differing = _differing_in(entry.identity)
                if entry.identity is None or (entry.identity["kind"] == self._kind and is_the_same(entry)):
                    self._memory.identity = entry.identity
                    return name
        self._differing = _differing_in(self._memory.identity)
        return None

    def _is_the_same(self, entry: Entry) -> bool:
        """Whether it gives the batch that was to come next, or else the one that it began with."""
        assert entry.identity is not None
        if entry.other_world and not self._is_split:
            return False
        position = entry.position
        is_proved = False
        if position.stream and position.stream.next_digest is not None and self._has_same_loader(position):
            self._spare = self._open_from_state(position)
            is_proved = self._spare is not None
        if self._is_true_everywhere(is_proved):
            return True
        first_digest = self._first_digest(entry.identity["epoch"])
        return self._is_true_everywhere(first_digest == entry.identity["digest"])

    def _may_be_the_same(self, entry: Entry) -> bool:
        """For a stream that starts otherwise than the checkpoint's did: whether only its order may have changed."""
        assert entry.identity is not None
        if entry.is_claimed:
            return False
        if (entry.other_world and not self._is_split) or not self._request.exact_resume:
            return True
        if not self._can_start_again:
            return entry.position.is_under_way
        epoch = entry.identity["epoch"]
        first_digest = self._first_digest(epoch)
        self._spare = None
        is_repeatable = self._first_digest(epoch) == first_digest
        if not self._is_true_everywhere(is_repeatable):
            return True
        is_found, has_seen_all = self._search(epoch, set(entry.identity["samples"]))
        if not self._is_true_everywhere(not is_found):
            return True
        return entry.position.is_under_way and not self._is_true_everywhere(has_seen_all)

    def _first_digest(self, epoch: int) -> int | None:
        if not self._can_start_again or self._memory.first_state is not None:
            return self._look_at_start(epoch).first_digest
        start = self._start_of(epoch)
        loader = self._loader(self._expendable(), self._puller(start), epoch)
        return OpenStream(loader, start, checks_workers=False).first_digest

    def _expendable(self) -> object:
        """A stream may remember how far it has been read. One that cannot be rewound is looked at through a copy."""
        return copy.copy(self._stream) if self._memory.first_state is None else self._stream

    def _search(self, epoch: int, digests: set[int]) -> tuple[bool, bool]:
        """Whether one of these samples is near the stream's start, and whether that was the whole stream."""
        self._spare = None
        self._rewind()
        seen = 0
        puller = replace(self._puller(self._start_of(epoch)), is_searching=True)
        for _, sealed in self._loader(self._expendable(), puller, epoch):
            rank.report_progress()
            seen += len(sealed.value)
            if digests.intersection(sealed.value) or seen > _SEARCHED_SAMPLES:
                return bool(digests.intersection(sealed.value)), False
        return False, True

    # Opening it

    def _start_of(self, epoch: int, is_seeded: bool = True) -> Position:
        return Position(epoch, stream=StreamPlace(self._request.workers, self._batch_size, {}, is_seeded=is_seeded))

    def _puller(self, start: Position) -> Puller:
        assert start.stream is not None
        request = self._request
        loaders = self._backend.loaders
        seeds = self._seeds.within(f"{request.seed}/{start.epoch}") if start.stream.is_seeded else Seeds()
        if start.offset and not start.stream.marks:  # an inexact resume should at least draw other numbers
            seeds = seeds.within(start.offset)
        return Puller(
            loaders=loaders,
            collator=request.collator(loaders),
            division=self._division,
            seeds=seeds,
            place=start.stream._replace(batch_size=self._batch_size),
            is_split=self._is_split,
            drop_last=request.drop_last,
            wants_whole=self._wants_whole,
            differing=self._differing,
        )

    def _loader(self, stream: Any, puller: Puller, epoch: int) -> Iterable[Any]:
        request = self._request
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        self._memory.is_part_read = True
        seed = random.Random(f"{request.seed}/{epoch}/{0 if self._is_split else self._division.data_rank}")
        options = {**request.loader_options, "collate_fn": unchanged}
        return self._backend.loaders.stream(Pulling(stream, puller), seed.getrandbits(32), options)

    def _open(self, start: Position) -> OpenStream:
        loader = self._loader(self._stream, self._puller(start), start.epoch)
        return OpenStream(loader, start, checks_workers=self._backend.has_values)

    def _open_first(self, epoch: int) -> OpenStream:
        """Open a stream of which nothing is known, and compare its readers' openings. It is a collective."""
        if self._memory.is_part_read:
            self._rewind()
        start = self._start_of(epoch)
        puller = replace(self._puller(start), differing=None)
        items = iter(self._loader(self._stream, puller, epoch))
        own = [sealed.value for _, sealed in itertools.islice(items, max(self._request.workers, 1))]
        self._differing = differing_generators(list(itertools.chain(*self._strategy.all_gather(own))))
        if self._differing and self._request.workers:  # they have read on without the answer
            return self._open(start)
        puller.differing = self._differing
        return OpenStream(items, start, checks_workers=self._backend.has_values)

    def _rewind(self) -> None:
        if self._memory.first_state is not None and not self._request.workers:
            self._stream.load_state_dict(pickle.loads(self._memory.first_state))

    def _look_at_start(self, epoch: int, is_seeded: bool = True) -> OpenStream:
        spare = self._spare
        if spare is None or spare.offset or (spare.position.epoch != epoch and self._can_start_again):
            if self._memory.is_part_read:
                self._rewind()
            spare = self._spare = self._open(self._start_of(epoch, is_seeded))
        return spare

    def _has_same_loader(self, position: Position) -> bool:
        assert position.stream is not None
        has_same_workers = max(position.stream.workers, 1) == max(self._request.workers, 1)
        return has_same_workers and position.stream.batch_size in (None, self._batch_size)

    def _open_from_state(self, position: Position) -> OpenStream | None:
        """The stream after ``load_state_dict``, if it then gives the batch that was to come."""
        place = position.stream
        assert place is not None
        spare = self._spare
        if spare is not None and spare.offset == position.offset and spare.next_digest == place.next_digest:
            return spare
        has_states = any(mark.state is not None for mark in place.marks.values())
        if not has_states or not hasattr(self._stream, "load_state_dict"):
            return None
        self._spare = None
        is_checked = place.next_digest is not None and self._request.exact_resume
        try:
            opened = self._open(position._replace(stream=place._replace(workers=self._request.workers)))
        except Exception:  # it cannot use that state. Any other fault shows again when it is read from its start.
            return None
        return None if is_checked and opened.next_digest != place.next_digest else opened

    def _resume(self, start: Position, other_world: int | None) -> OpenStream:
        place = start.stream
        assert place is not None
        problem = self._obstacle(start, other_world)
        if problem and self._request.exact_resume:
            raise DistcoreError(f"{problem}; or {_INEXACT}")
        left = self._memory.only_pass.get(self._wants_whole)
        if left is not None and left.offset == start.offset:
            return left
        if place.is_exhausted and not problem:
            self._rewind()
            return OpenStream((), start, checks_workers=False)
        opened = None if problem else self._open_from_state(start)
        if opened is not None:
            return opened
        if not self._request.exact_resume:
            self._rewind()
            return self._open(self._start_of(start.epoch)._replace(offset=start.offset))
        reason = "it has no state_dict() and load_state_dict()"
        if hasattr(self._stream, "load_state_dict"):
            reason = "its state_dict() leaves something out, such as a shuffle buffer"
        self._backend.warn_once(f"the stream is read again up to batch {start.offset} to resume, since {reason}")
        opened = self._look_at_start(start.epoch, place.is_seeded)
        opened.skip_to(start.offset)
        return opened

    def _obstacle(self, start: Position, other_world: int | None) -> str | None:
        assert start.stream is not None
        if other_world and not self._is_split:
            return (
                f"the checkpoint holds the positions of {other_world} streams, one for each data rank, and this job "
                f"has {self._division.data_ranks} data ranks. A job that passes split_stream=True can resume on any "
                f"number; resume this one with {other_world}"
            )
        if not self._has_same_loader(start):
            return (
                f"the checkpoint is in the middle of a stream, whose order depends on how it is read; pass "
                f"num_workers={start.stream.workers}, and keep the batch size"
            )
        return None

    def _open_epoch(self, start: Position, other_world: int | None) -> OpenStream:
        is_new = self._memory.identity is None and not start.is_under_way
        if is_new and (self._can_start_again or not self._memory.is_part_read):
            opened = self._open_first(start.epoch)
        elif not start.is_under_way:
            opened = self._look_at_start(start.epoch)
        else:
            assert start.stream is not None
            with rank.activity("loading"), self._backend.together("resume the stream"):
                opened = self._resume(start, other_world)
                expected = start.stream.next_digest
                if self._request.exact_resume and expected is not None and opened.next_digest != expected:
                    raise DistcoreError(
                        f"after {start.offset} batches of epoch {start.epoch}, it gives other samples than it did "
                        "before; seed its shuffling and any generator of its own. If it is meant to be other data, "
                        f"pass another seed= to start it from its beginning. Or {_INEXACT}"
                    )
        self._spare = None
        if not self._can_start_again:
            self._memory.only_pass = {self._wants_whole: opened}
        if is_new:
            self._memory.identity = {
                "kind": self._kind,
                "epoch": start.epoch,
                "digest": opened.first_digest,
                "samples": [content.digest_of_sketch(sketch) for sketch in opened.sketches[0]],
                "differing": self._differing,
            }
        return opened

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        memory = self._memory
        self._memory = Memory(first_state=memory.first_state)
        has_moved = memory.first_state is not None and not self._request.workers
        state = pickle.dumps(self._stream.state_dict()) if has_moved else None
        self._rewind()
        try:
            yield
        finally:
            if state is not None:
                self._stream.load_state_dict(pickle.loads(state))

    # Its batches

    def read(self, start: Position, end_epoch: int, name: str, other_world: int | None = None) -> Iterator[Item]:
        for epoch in range(start.epoch, end_epoch):
            position = start if epoch == start.epoch else Position(epoch)
            opened = self._open_epoch(position, other_world)
            is_checked = epoch == start.epoch and self._strategy.plan.world_size > 1 and self._backend.has_values
            read = self._read_split if self._is_split else self._read_own
            has_given = position.is_under_way
            for item in read(opened, epoch, is_checked):
                has_given = True
                yield item
            self._memory.is_part_read = False
            self._memory.only_pass.clear()
            if not has_given:
                raise DistcoreError(
                    f"the stream gave no batch in epoch {epoch}; it must start again each time that it is iterated "
                    "over, which a generator object does not"
                )

    def _read_split(self, opened: OpenStream, epoch: int, is_checked: bool) -> Iterator[Item]:
        if is_checked:
            self._require_the_same_everywhere(opened)
        while (loaded := opened.take()) is not None:
            share = self._division.share_of(loaded.pulled.samples)
            batches, forms = self._received(loaded.batches, loaded.pulled.forms)
            note = Note(forms, share.first, share.has_empty_shares, share.is_uneven, epoch, opened.position)
            yield Item(batches, self._is_whole, note)

    def _read_own(self, opened: OpenStream, epoch: int, is_checked: bool) -> Iterator[Item]:
        """Go on until every rank has run out. Meanwhile, a rank that has run out gets batches with no rows."""
        first = self._division.data_rank * self._division.passes
        is_checked = is_checked and self._division.data_ranks > 1 and self._is_true_everywhere(not opened.offset)
        agreed = deque(self._agree_on_next(opened, batches=1))
        empty = None
        while True:
            ranks_with, ranks_without, passes, squares = agreed.popleft()
            is_uneven = passes**2 != squares * (ranks_with + ranks_without)
            if is_checked:
                is_checked = self._check_ranks(opened, has_ended=not ranks_with) == Likeness.UNDECIDED
            if not ranks_with:
                return
            if ranks_without and empty is None:
                empty = self._empty_batches(opened)
            loaded = opened.take()
            if loaded is not None:
                batches, forms = self._received(loaded.batches, loaded.pulled.forms)
            else:
                batches = list(empty or ())
                forms = [Form(0, is_by_sample=False)] * len(batches)
            outlook = self._outlook(opened.next_samples)
            note = Note(forms, first, bool(ranks_without), is_uneven, epoch, opened.position, outlook)
            yield Item(batches, self._is_whole if loaded else self._wants_whole, note)
            if not agreed:
                agreed += [outlook.sums] if outlook.sums else self._agree_on_next(opened, _BATCHES_AHEAD)

    def _outlook(self, samples: int) -> Outlook:
        return Outlook(len(self._division.sizes_in(samples)))

    def _agree_on_next(self, opened: OpenStream, batches: int) -> list[Sequence[float]]:
        """With no step to ride on, one exchange serves as many batches as every rank can read in a moment."""
        if self._strategy.plan.world_size == 1:
            return [self._outlook(opened.next_samples).numbers()]
        known = [self._outlook(samples).numbers() for samples in opened.look_ahead(batches, _SECONDS_AHEAD)]
        unknown = [[0.0] * Outlook.SIZE] * (batches - len(known))
        sums = sum_groups(self._strategy.sum_over_ranks, *known, *unknown)
        return [entry for entry in sums if entry[0] + entry[1] == sums[0][0] + sums[0][1]]

    def _empty_batches(self, opened: OpenStream) -> list[object]:
        """What a rank yields once it has run out."""
        if not self._wants_whole:
            return []
        own = None
        if opened.ahead is not None:
            own = [emptied(opened.ahead.batches[0], opened.ahead.pulled.forms[0].rows)]
        return borrow(self._backend, own)

    def _check_ranks(self, opened: OpenStream, has_ended: bool) -> Likeness:
        own = opened.sketches[0]
        mains = self._strategy.broadcast(own)
        likeness = Likeness.DIFFERENT
        if self._division.data_rank and own and mains:
            likeness = copies.compare(mains, own, has_ended)
        likeness = Likeness(int(self._strategy.all_reduce(float(likeness), "max")))
        advice = "shard the stream by strategy.data_rank, or pass split_stream=True"
        if likeness == Likeness.COPIES:
            raise DistcoreError(
                f"the data ranks read the same samples from the stream, so each would be trained on "
                f"several times; {advice}"
            )
        if likeness == Likeness.SAME_START:
            self._backend.warn_once(
                "the data ranks' streams differ only by the random numbers that they draw; unless the stream makes "
                f"its samples up, {advice}"
            )
        return likeness

    def _require_the_same_everywhere(self, opened: OpenStream) -> None:
        own = opened.sketches[0]
        mains_digest, mains = self._strategy.broadcast((opened.next_digest, own))
        is_the_same = own == mains if own else opened.next_digest == mains_digest or not self._request.exact_resume
        if not self._is_true_everywhere(is_the_same or copies.are_aligned(mains, own)):
            raise DistcoreError(
                "split_stream=True needs the same stream on every rank, and the ranks' first samples differ; seed its "
                "shuffling, or remove split_stream if it is sharded by rank already"
            )
