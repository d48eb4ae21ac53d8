"""One rank's pass over a stream, which is always a batch ahead."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from distcore.errors import DistcoreError
from distcore.supervision import rank
from distcore.training.batching import copies
from distcore.training.batching.content import Sketch
from distcore.training.batching.position import Mark, Position, StreamPlace
from distcore.training.batching.pulling import Pulled


class Loaded(NamedTuple):
    batches: list[Any]
    pulled: Pulled
    #: The marks that it moves, with those of any batches before it that the collate function has dropped.
    marks: dict[int, Mark]


class OpenStream:
    """Knowing the next batch lets the ranks agree on the stream's end during a step, and a resume prove its place."""

    def __init__(self, loader: Iterable[Any], start: Position, checks_workers: bool) -> None:
        assert start.stream is not None
        self._items = (item for item in loader)  # some loaders start again if asked after their end
        self._has_ended = False
        self._epoch = start.epoch
        self._start = start.stream
        self._marks = start.stream.marks
        self._next_worker = start.stream.next_worker
        self._is_checking_workers = checks_workers and start.stream.workers > 1 and not start.offset
        #: The batches that have been taken in this epoch.
        self.offset = start.offset
        #: Each worker's first samples.
        self.sketches: dict[int, list[Sketch]] = defaultdict(list)
        # Each worker has a state of its own, so it takes a batch from each to prove the place.
        self._depth = max(start.stream.workers, 1)
        self._coming: deque[Loaded] = deque()
        self._fill(self._depth)

    @property
    def ahead(self) -> Loaded | None:
        """The next batch; None once the stream has run out."""
        return self._coming[0] if self._coming else None

    @property
    def next_samples(self) -> int:
        """The samples in the next batch, which counts as at least one; 0 once the stream has run out."""
        return max(self._coming[0].pulled.samples, 1) if self._coming else 0

    @property
    def first_digest(self) -> int | None:
        """The digest of the next batch."""
        return int(self._coming[0].pulled.digest) if self._coming else None

    @property
    def next_digest(self) -> int | None:
        """The digest of every worker's next batch."""
        return self._place().next_digest

    @property
    def position(self) -> Position:
        return Position(self._epoch, self.offset, stream=self._place())

    def _place(self) -> StreamPlace:
        start = self._start
        digests = tuple([loaded.pulled.digest for loaded in itertools.islice(self._coming, self._depth)])
        return StreamPlace(
            start.workers, start.batch_size, self._marks, self._next_worker, digests, not digests, start.is_seeded
        )

    def take(self) -> Loaded | None:
        if not self._coming:
            return None
        taken = self._coming.popleft()
        self._marks = {**self._marks, **taken.marks}
        self._next_worker = (taken.pulled.worker + 1) % self._depth
        self.offset += 1
        self._fill(self._depth)
        return taken

    def look_ahead(self, batches: int, seconds: float) -> list[int]:
        """The samples in each of the next batches, as far as can be read in that time; 0 for those past the end."""
        deadline = time.perf_counter() + seconds
        while len(self._coming) < batches and time.perf_counter() < deadline and not self._has_ended:
            self._fill(len(self._coming) + 1)
        samples = [max(loaded.pulled.samples, 1) for loaded in itertools.islice(self._coming, batches)]
        return samples + [0] * (batches - len(samples)) if self._has_ended else samples

    def skip_to(self, offset: int) -> None:
        while self.offset < offset and self.take():
            rank.report_progress()

    def _fill(self, depth: int) -> None:
        marks = {}
        while len(self._coming) < depth:
            item = next(self._items, None)
            if item is None:
                self._has_ended = True
                self._check_workers(has_ended=True)
                return
            batches, sealed = item
            pulled = sealed.value
            if pulled is None:
                continue
            if pulled.sketches:
                self.sketches[pulled.worker] += pulled.sketches
                self._check_workers(has_ended=False)
            marks[pulled.worker] = pulled.mark
            is_dropped = bool(batches) and all(batch is None for batch in batches)
            if not is_dropped:
                self._coming.append(Loaded(batches, pulled, marks))
                marks = {}

    def _check_workers(self, has_ended: bool) -> None:
        if not self._is_checking_workers:
            return
        likeness = copies.compare(self.sketches[0], self.sketches[1], has_ended)
        self._is_checking_workers = likeness == copies.Likeness.UNDECIDED
        if likeness == copies.Likeness.COPIES:
            raise DistcoreError(
                "every loader worker reads the same samples from the stream, so each would be trained on "
                f"{self._depth} times; shard the stream by get_worker_info(), or pass num_workers=1"
            )
