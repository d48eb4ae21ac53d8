"""After a load, two scripts make the same calls of ``batches`` and mean different epochs by them.

One goes through ``range(total)`` again, and needs the finished calls to yield nothing. The other goes on with
``range(start, total)``, and would skip those epochs twice. Only the script's own count of epochs tells them apart, and
it may come from anywhere. So a checkpoint notes the variables that could be that count, as they were at the first call,
and a resumed script in which one has moved on by the finished epochs is asked for ``epoch=``.
"""

from __future__ import annotations

import inspect
import numbers
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching.position import Entry

_FIX = "pass epoch= to say which epoch each call starts at"


class Counters:
    """The whole numbers with which a script may count its epochs. Call its methods on every rank."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend
        #: What the script has set before it made the Engine is a setting, such as the number of epochs.
        self._settings = _script_variables()
        self._in_extra: set[int] = set()

    def note_extra(self, extra: object) -> None:
        """Note what the main rank has saved beside the model."""
        self._in_extra = self._backend.strategy.broadcast(_whole_numbers(extra))

    def at_first_call(self) -> dict[str, int]:
        """The variables that stand where a count of epochs begins."""
        return {name: value for name, value in _script_variables().items() if value in (0, 1)}

    def check(self, entry: Entry, epochs: int, first_epoch: int) -> None:
        """Refuse, or warn of, a call of so many ``epochs`` that ends before the checkpoint's did."""
        finished = entry.position.epoch
        end_epoch = first_epoch + epochs
        if not finished or (finished < end_epoch and entry.end_epoch <= end_epoch):
            return
        # The count may be of epochs or of calls, and may include the one that was under way.
        counts = {count + more for count in (finished, finished // epochs) for more in (0, 1)}
        witness = None
        if self._in_extra & {*counts, finished - 1, finished // epochs - 1}:
            witness = "a count in its extra"
        elif not first_epoch:
            witness = self._backend.strategy.broadcast(self._moved_variable(entry.counters, counts - {0}))
        if witness:
            raise DistcoreError(
                f"the checkpoint has finished {finished} epochs of this data, which batches() would skip; the script "
                f"seems to go on from {witness}, and so would skip them twice; {_FIX}"
            )
        if finished >= end_epoch:
            self._backend.warn_once(
                f"the checkpoint has finished {finished} epochs of this data, so a call that covers only those yields "
                f"nothing; if the script skips them itself, {_FIX}"
            )

    def _moved_variable(self, first_values: Mapping[str, int], counts: set[int]) -> str | None:
        for name, value in _script_variables().items():
            if name in first_values and value != self._settings.get(name) and value - first_values[name] in counts:
                return f"its variable {name.rpartition('.')[2]}, which is {value}"
        return None


def _script_variables() -> dict[str, int]:
    """The whole numbers in the functions that have called the Engine, but for their arguments."""
    variables = {}
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("distcore"):
            arguments = inspect.getargs(frame.f_code).args
            for name, value in _locals_of(frame).items():
                if name not in arguments and _is_whole_number(value):
                    variables[f"{frame.f_code.co_name}.{name}"] = int(value)
        frame = frame.f_back
    return variables


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy. Before Python 3.13, reading a function's variables fills the dict that its ``locals()`` returns."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in frame.f_code.co_names:  # the function may have kept that dict
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if frame.f_trace is None:  # a debugger writes it back
        snapshot.clear()  # or it would keep alive what the function deletes, such as a model
    return variables


def _is_whole_number(value: object) -> bool:
    return issubclass(type(value), numbers.Integral) and type(value) is not bool


def _whole_numbers(value: Any) -> set[int]:
    if _is_whole_number(value):
        return {int(value)}
    if isinstance(value, Mapping):
        return set().union(*map(_whole_numbers, value.values()))
    if isinstance(value, tuple | list) and len(value) <= 4:
        return set().union(*map(_whole_numbers, value))
    return _whole_numbers(vars(value)) if hasattr(value, "__dataclass_fields__") else set()
