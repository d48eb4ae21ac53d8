"""One rank's pass over a stream, which is always a batch ahead."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from distcore.errors import DistcoreError
from distcore.supervision import rank
from distcore.training.batching import copies
from distcore.training.batching.content import Sketch
from distcore.training.batching.position import Mark, Position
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
        self._epoch = start.epoch
        self._place = start.stream
        self._is_checking_workers = checks_workers and start.stream.workers > 1 and not start.offset
        #: The batches that have been taken in this epoch.
        self.offset = start.offset
        #: Each worker's first samples.
        self.sketches: dict[int, list[Sketch]] = defaultdict(list)
        # Each worker has a state of its own, so it takes a batch from each to prove the place.
        self._coming: deque[Loaded] = deque()
        self._fill()

    @property
    def ahead(self) -> Loaded | None:
        """The next batch; None once the stream has run out."""
        return self._coming[0] if self._coming else None

    @property
    def first_digest(self) -> int | None:
        """The digest of the next batch."""
        return self._coming[0].pulled.digest if self._coming else None

    @property
    def next_digest(self) -> int | None:
        """The digest of every worker's next batch."""
        return sum(loaded.pulled.digest for loaded in self._coming) if self._coming else None

    @property
    def position(self) -> Position:
        place = self._place._replace(next_digest=self.next_digest, is_exhausted=not self._coming)
        return Position(self._epoch, self.offset, stream=place)

    def take(self) -> Loaded | None:
        if not self._coming:
            return None
        taken = self._coming.popleft()
        place = self._place
        next_worker = (taken.pulled.worker + 1) % max(place.workers, 1)
        self._place = place._replace(marks={**place.marks, **taken.marks}, next_worker=next_worker)
        self.offset += 1
        self._fill()
        return taken

    def skip_to(self, offset: int) -> None:
        while self.offset < offset and self.take():
            rank.report_progress()

    def _fill(self) -> None:
        marks = {}
        while len(self._coming) < max(self._place.workers, 1):
            item = next(self._items, None)
            if item is None:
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
                f"{self._place.workers} times; shard the stream by get_worker_info(), or pass num_workers=1"
            )
