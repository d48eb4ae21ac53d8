"""One rank's pass over a stream, which is always one batch ahead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from distcore.errors import DistcoreError
from distcore.supervision import rank
from distcore.training.batching import copies
from distcore.training.batching.content import Sketch
from distcore.training.batching.position import Position
from distcore.training.batching.pulling import Pulled


class Loaded(NamedTuple):
    batches: list[Any]
    pulled: Pulled


class OpenStream:
    """Knowing the next batch lets the ranks agree on the stream's end during a step, and a resume prove its place."""

    def __init__(self, loader: Iterable[Any], start: Position, checks_workers: bool) -> None:
        assert start.stream is not None
        self._items = iter(loader)
        self._epoch = start.epoch
        self._place = start.stream
        self._is_checking_workers = checks_workers and start.stream.workers > 1 and not start.offset
        #: The batches that have been taken in this epoch.
        self.offset = start.offset
        #: Each worker's first samples.
        self.sketches: dict[int, list[Sketch]] = defaultdict(list)
        #: The next batch; None once the stream has run out.
        self.ahead = self._pull()

    @property
    def next_digest(self) -> int | None:
        return None if self.ahead is None else self.ahead.pulled.digest

    @property
    def position(self) -> Position:
        place = self._place._replace(next_digest=self.next_digest, is_exhausted=self.ahead is None)
        return Position(self._epoch, self.offset, stream=place)

    def take(self) -> Loaded | None:
        taken = self.ahead
        if taken is not None:
            self._pass(taken.pulled)
            self.offset += 1
            self.ahead = self._pull()
        return taken

    def skip_to(self, offset: int) -> None:
        while self.offset < offset and self.take():
            rank.report_progress()

    def _pass(self, pulled: Pulled) -> None:
        place = self._place
        next_worker = (pulled.worker + 1) % max(place.workers, 1)
        self._place = place._replace(marks={**place.marks, pulled.worker: pulled.mark}, next_worker=next_worker)

    def _pull(self) -> Loaded | None:
        for batches, sealed in self._items:
            pulled = sealed.value
            if pulled is None:
                continue
            if pulled.sketches:
                self.sketches[pulled.worker] += pulled.sketches
                self._check_workers(has_ended=False)
            if not batches or any(batch is not None for batch in batches):
                return Loaded(batches, pulled)
            self._pass(pulled)  # the collate function has dropped every sample
        self._check_workers(has_ended=True)
        return None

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
