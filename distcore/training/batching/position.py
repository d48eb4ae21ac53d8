"""How far a job has got in each dataset, and how checkpoints store that."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsInt

# A checkpoint stores each position under one of these names. They are part of its format: never reword them.
SHUFFLED = "{size} samples shuffled with seed {seed}"
IN_ORDER = "{size} samples in order"
SAMPLED = "{size} samples from a sampler with seed {seed}"
OWN_STREAM = "a stream for each data rank"
SPLIT_STREAM = "one stream in batches of {size}"
WITH_SEED = "{name}, with seed {seed}"
NUMBERED = "{name} (number {number})"
#: In a released checkpoint, the state of a loader worker that has yielded its last batch.
_ENDED = b""


class Mark(NamedTuple):
    """How far one loader worker has got in a stream."""

    batches: int = 0
    #: The stream's pickled ``state_dict()``, and the batches before it. The rest are read again.
    state: bytes | None = None
    batches_before_state: int = 0
    has_ended: bool = False


class StreamPlace(NamedTuple):
    """What it takes to find a place in a stream again."""

    #: The order of a stream's samples depends on the number of loader workers.
    workers: int
    batch_size: int | None
    marks: Mapping[int, Mark]
    next_worker: int = 0
    #: The digest of each worker's next batch. A released checkpoint has none.
    next_digests: tuple[SupportsInt, ...] = ()
    #: Whether this rank's stream has run out in this epoch, while other ranks' go on.
    is_exhausted: bool = False
    #: False in an epoch that a release began which did not seed each batch.
    is_seeded: bool = True

    @property
    def next_digest(self) -> int | None:
        return sum(map(int, self.next_digests)) if self.next_digests else None


class Position(NamedTuple):
    epoch: int = 0
    #: What has been trained on in this epoch: global samples of an indexed dataset, or this rank's batches of a stream.
    offset: int = 0
    #: The sizes that the dataset had earlier in this epoch, if it has grown since.
    earlier_sizes: tuple[int, ...] = ()
    #: The digest of the order that a sampler has drawn for this epoch.
    order: int | None = None
    stream: StreamPlace | None = None

    @property
    def is_under_way(self) -> bool:
        return bool(self.offset or (self.stream and self.stream.is_exhausted))


@dataclass
class Entry:
    """What an Engine knows of one dataset that it has trained on."""

    position: Position
    #: Digests of some samples, by which the dataset is known; None in a released checkpoint.
    identity: Mapping[str, Any] | None
    #: The epoch at which the call that reached the position was to end.
    end_epoch: int = 0
    #: False if the script read ahead, and it is not known which batch it trained on.
    is_certain: bool = True
    #: The script's variables that may count its epochs, as they were when it first asked for this dataset.
    counters: Mapping[str, int] = field(default_factory=dict)

    # The rest is about this process, and is not stored.

    #: The epochs that finished calls of ``batches`` have covered. The next call's epochs follow those.
    epochs_covered: int = 0
    #: Whether the position is the checkpoint's, and has not moved since.
    is_loaded: bool = False
    #: Whether the script has asked for this dataset.
    is_claimed: bool = True
    #: The number of data ranks that saved the position, where this job has another.
    other_world: int | None = None

    def as_record(self) -> dict[str, Any]:
        """Plain data."""
        record = self.position._asdict()
        stream = self.position.stream
        if stream is not None:
            marks = {worker: mark._asdict() for worker, mark in stream.marks.items()}
            record["stream"] = stream._asdict() | {"marks": marks, "next_digests": tuple(map(int, stream.next_digests))}
        return record | {
            "identity": self.identity,
            "end_epoch": self.end_epoch,
            "is_certain": self.is_certain,
            "counters": self.counters,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any], unpickler: type[pickle.Unpickler]) -> Entry:
        """``unpickler`` vets each stream's state, which a loader's worker will then unpickle without any check."""
        place = None
        if record.get("stream"):
            marks = {worker: Mark(**mark) for worker, mark in record["stream"]["marks"].items()}
            place = StreamPlace(**{**record["stream"], "marks": marks})
        elif "workers" in record:
            place = _released_place(record)
        if place is not None:
            marks = {worker: _vetted(mark, unpickler) for worker, mark in place.marks.items()}
            place = place._replace(marks=marks)
        sizes = tuple(record.get("earlier_sizes", ()))
        position = Position(record["epoch"], record["offset"], sizes, record.get("order"), place)
        return cls(
            position,
            identity=record.get("identity"),
            end_epoch=record.get("end_epoch", 0),
            is_certain=record.get("is_certain", True),
            counters=record.get("counters", {}),
            is_loaded=True,
            is_claimed=False,
        )


def _vetted(mark: Mark, unpickler: type[pickle.Unpickler]) -> Mark:
    if mark.state is None:
        return mark
    return mark._replace(state=pickle.dumps(unpickler(io.BytesIO(mark.state)).load()))


def _released_place(record: Mapping[str, Any]) -> StreamPlace:
    """Release 0.1 stored the stream's own state; or with workers, each one's pickled state and whose turn it was."""
    state = record["state"]
    place = StreamPlace(record["workers"], None, {}, is_exhausted=record["is_exhausted"], is_seeded=False)
    if state is None:
        return place
    if not place.workers:
        return place._replace(marks={0: Mark(state=pickle.dumps(state))})
    marks = {
        worker: Mark(has_ended=True) if pickled == _ENDED else Mark(state=pickled)
        for worker, pickled in state["states"].items()
    }
    return place._replace(marks=marks, next_worker=state["next_worker"])
