"""Look at what another thread is doing, while it runs."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
