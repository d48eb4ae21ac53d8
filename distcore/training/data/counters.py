"""After a load, two scripts make the same calls of ``batches`` and mean different epochs by them.

One goes through ``range(total)`` again, and needs the finished calls to yield nothing. The other goes on with
``range(start, total)``. Only ``epoch=`` tells them apart, so it is asked for wherever a script could be the second.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching.position import Entry
from distcore.training.workers import Workers

_FIX = "pass epoch= to say which epoch each call starts at"


def counters_in(extra: object, workers: Workers) -> set[int]:
    """The whole numbers that the main rank has saved beside the model, which may count its epochs."""
    return workers.broadcast(_whole_numbers(extra))


def _whole_numbers(value: object) -> set[int]:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return {int(value)}
    if isinstance(value, Mapping):
        return set().union(*map(_whole_numbers, value.values()))
    if isinstance(value, tuple | list) and len(value) <= 4:
        return set().union(*map(_whole_numbers, value))
    return _whole_numbers(vars(value)) if hasattr(value, "__dataclass_fields__") else set()


def check(backend: AnyBackend, entry: Entry, epochs: int, end_epoch: int, counters: set[int]) -> None:
    """Refuse, or warn of, a call that ends before the checkpoint's did."""
    finished = entry.position.epoch
    if finished < end_epoch and entry.end_epoch <= end_epoch:
        return
    counts = {count + shift for count in (finished, finished // epochs) for shift in (-1, 0, 1)}
    if finished and counters & counts:
        raise DistcoreError(
            f"the checkpoint has finished {finished} epochs of this data, which batches() would skip, and its extra "
            f"holds a count from which the script may go on, which would skip them twice; {_FIX}"
        )
    if finished >= end_epoch:
        backend.warn_once(
            f"the checkpoint has finished {finished} epochs of this data, so a call that covers only those yields "
            f"nothing; if the script skips them itself, {_FIX}"
        )
