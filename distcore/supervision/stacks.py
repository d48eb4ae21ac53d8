"""Look at what another thread is doing, while it runs."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_LAST_LOOK_TIMEOUT = 30.0


class UntilExit:
    """Runs a daemon thread's looks at the script until the script ends, and makes Python's exit wait for the last.

    A look may be left with the only reference to a frame, and so free its tensors. A framework gives up the GIL for
    that, and a thread that takes it back while Python shuts down aborts the process.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_ended = False
        self._process = os.getpid()
        atexit.register(self._end)

    def run(self, look: Callable[[], None]) -> None:
        """Call ``look`` unless the script has ended. It may fail, as when the job's group is being destroyed."""
        with self._lock, suppress(Exception):
            if not self._has_ended:
                look()

    def _end(self) -> None:
        self._has_ended = True
        is_forked = os.getpid() != self._process  # and so has the lock, but not the thread
        if not is_forked and self._lock.acquire(timeout=_LAST_LOOK_TIMEOUT):
            self._lock.release()


def frames_of(thread: int | None) -> list[FrameType]:
    """A thread's stack, from the innermost frame outwards."""
    frames = []
    with _without_collections():
        frame = sys._current_frames().get(thread or 0)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def exception_being_handled(thread: int) -> BaseException | None:
    with _without_collections():
        found: object = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


@contextmanager
def _without_collections() -> Iterator[None]:
    """Before Python 3.12, making a frame's object can start the garbage collector.

    A finalizer may then let the other thread leave that frame, and the process ends in a segmentation fault.
    """
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        yield
    finally:
        if must_pause:
            gc.enable()
