"""Which of the batches that ``engine.batches`` has handed out a step trains on.

It is not always the latest: a script may skip batches, read ahead of its steps, or keep them all in a list.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.batching import content
from distcore.training.batching.items import Note, Outlook
from distcore.training.batching.splitting import arrays_in

#: A batch is known by the identity of its first few tensors.
_ANCHORS = 3
#: No prefetcher is this far ahead, so an older batch that nobody holds is forgotten.
_MOST_AHEAD = 256
#: Any further streams that are read at the same time make an exchange of their own.
_RIDING_STREAMS = 2


@dataclass
class Handout:
    reading: Reading
    number: int
    note: Note
    anchors: dict[int, weakref.ref[Any]]

    @property
    def is_alive(self) -> bool:
        return any(anchor() is not None for anchor in self.anchors.values())


class Reading:
    """One iteration over ``engine.batches``."""

    def __init__(self, on_trained: Callable[[Reading, Note], None], is_resumed: bool) -> None:
        self.is_running = True
        self.reads_ahead = False
        #: The batches that the first step found, if it could not tell which of them it had.
        self.doubt = 0
        #: The number of batches that have been handed out, and that of the last one to be trained on.
        self.count = 0
        self.trained = 0
        self.steps = 0
        self._on_trained = on_trained
        self._is_resumed = is_resumed
        self._handouts: deque[Handout] = deque()
        self._by_anchor: dict[int, Handout] = {}
        self._first_digests: set[int] = set()

    def hand_out(self, batch: object, note: Note) -> None:
        self.count += 1
        anchors = {id(value): weakref.ref(value) for value in _anchors_in(batch)[:_ANCHORS] if _has_weak_refs(value)}
        handout = Handout(self, self.count, note, anchors)
        if self.count == 1:
            self._first_digests = _digests(batch)
        while self._handouts and self._is_obsolete(self._handouts[0]):
            oldest = self._handouts.popleft()
            for key in oldest.anchors:
                if self._by_anchor.get(key) is oldest:
                    del self._by_anchor[key]
        self._handouts.append(handout)
        self._by_anchor.update(dict.fromkeys(anchors, handout))

    def unseen(self, note: Note) -> Handout:
        """Count a batch that goes straight to a step, without passing through the script."""
        self.count += 1
        return Handout(self, self.count, note, {})

    def _is_obsolete(self, handout: Handout) -> bool:
        is_past = handout.number <= self.trained or handout.number < self.count - _MOST_AHEAD
        return is_past and not handout.is_alive

    @property
    def is_needed(self) -> bool:
        """Whether a later step may still train on one of its batches."""
        if self.is_running or (self.reads_ahead and self.trained < self.count):
            return True
        return bool(self._handouts) and self._handouts[0].is_alive

    def choose(self, values: Sequence[object], is_alone: bool) -> Handout | None:
        """The batch that ``values`` come from, if it is one of this iteration's."""
        if not self._handouts:
            return None
        latest = self._handouts[-1]
        untrained = self.count - self.trained
        if self.is_running and untrained == 1 and not self.reads_ahead:
            return latest
        found = self._find(values)
        if found is not None:
            self._refuse_cycling(found)
            self.reads_ahead |= found.number > self.trained and found is not latest
            return found
        if not self.steps and (self.is_running or is_alone):  # the script has copied the batch, perhaps to its device
            self.reads_ahead = bool(self._first_digests & _digests(values))
            self.doubt = 0 if self.reads_ahead or not self.is_running else untrained
        if self.reads_ahead and untrained:
            return next(handout for handout in self._handouts if handout.number > self.trained)
        return latest if self.is_running else None

    def _find(self, values: Sequence[object]) -> Handout | None:
        for value in [*arrays_in(values), *values]:
            handout = self._by_anchor.get(id(value))
            if handout is not None and handout.anchors[id(value)]() is value:
                return handout
        return None

    def _refuse_cycling(self, found: Handout) -> None:
        if self._is_resumed and not self.is_running and found.number == 1 and self.trained == self.count:
            raise DistcoreError(
                "these batches are only the rest of the epoch that the checkpoint was in, and the script is going "
                "through them again; in place of itertools.cycle() or a list, pass epochs= to batches()"
            )

    def mark_trained(self, handout: Handout, passes: int) -> None:
        """``passes`` is the number of the script's own backward passes, each of which may have had a batch."""
        untrained = handout.number - self.trained
        if untrained <= 0:
            return
        if self.doubt <= passes or (self.steps == 1 and untrained >= self.doubt):
            self.doubt = 0  # each step takes several batches
        self.trained = handout.number
        self.steps += 1
        self._on_trained(self, handout.note)


class Readings:
    """A job's iterations. They belong to no one Engine, since one Engine's batches may feed another, as in a GAN."""

    def __init__(self) -> None:
        self.all: list[Reading] = []
        #: While an Engine evaluates, ``batches`` starts from the beginning, and leaves each batch's note here.
        self.is_evaluating = False
        self.evaluated: Note | None = None

    def add(self, reading: Reading) -> None:
        self.all = [*(earlier for earlier in self.all if earlier.is_needed), reading]

    def choose(self, values: Sequence[object]) -> list[Handout]:
        """The batches that a step on ``values`` trains on: one of each dataset that is being read."""
        is_alone = not any(reading.is_running for reading in self.all)
        chosen = [reading.choose(values, is_alone) for reading in self.all]
        if len(self.all) > 1 or is_alone:
            self.all = [reading for reading in self.all if reading.is_needed]
        # An iteration that the script has merely peeked at and kept must not describe the step.
        found = [handout for handout in chosen if handout is not None]
        return [handout for handout in found if handout.number > handout.reading.trained] or found


def outlook_numbers(chosen: Sequence[Handout]) -> list[float]:
    """What rides on a step's exchange: for the first streams, whether this rank's has another batch."""
    numbers = [number for outlook in _outlooks(chosen) for number in outlook.numbers()]
    return numbers + [0.0] * (Outlook.SIZE * _RIDING_STREAMS - len(numbers))


def mark_trained(chosen: Sequence[Handout], outlook_sums: Sequence[float], passes: int) -> None:
    for place, outlook in enumerate(_outlooks(chosen)):
        outlook.sums = outlook_sums[Outlook.SIZE * place : Outlook.SIZE * (place + 1)]
    for handout in chosen:
        handout.reading.mark_trained(handout, passes)


def _outlooks(chosen: Sequence[Handout]) -> list[Outlook]:
    return [handout.note.outlook for handout in chosen if handout.note.outlook][:_RIDING_STREAMS]


def _anchors_in(batch: object) -> list[Any]:
    return arrays_in(batch) or [batch]


def _has_weak_refs(value: object) -> bool:
    return bool(type(value).__weakrefoffset__)


def _digests(batch: object) -> set[int]:
    """Of each tensor, but for those that many batches have alike, such as a mask of ones."""
    fields = [field for value in _anchors_in(batch)[:_ANCHORS] for field in content.sketch(value)]
    return {content.field_digest(field) for field in fields[:1] + [field for field in fields if len(set(field)) > 6]}
