"""A rank's side of ``distcore run``: telling the launcher how it fares, and answering its signals."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Literal

#: The launcher's named pipe, and what it calls this process.
EVENTS = "DISTCORE_EVENTS"
PROCESS = "DISTCORE_PROCESS"
JOIN_TIMEOUT = "DISTCORE_JOIN_TIMEOUT"
DEFAULT_JOIN_TIMEOUT = 600.0


def notify(event: Literal["joining", "joined", "stopping", "failing"]) -> None:
    """Tell the launcher, if there is one. It only sharpens the launcher's messages, so it never fails."""
    with contextlib.suppress(KeyError, OSError):
        message = f"{event} {os.environ[PROCESS]}\n".encode()
        pipe = os.open(os.environ[EVENTS], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, message)
        finally:
            os.close(pipe)


def report_progress(step: int | None = None) -> None:
    """Note that this rank has moved on; ``step`` is the number of updates so far, where the caller knows it."""


@contextlib.contextmanager
def activity(name: str) -> Iterator[None]:
    """Mark work that may take far longer than a step without being a hang, such as ``"saving"``."""
    yield


def print_stack_on_request() -> None:
    """Answer the launcher's USR2 with every thread's stack, unless the script has its own use for the signal."""
    if EVENTS in os.environ and signal.getsignal(signal.SIGUSR2) == signal.SIG_IGN:
        import faulthandler

        faulthandler.register(signal.SIGUSR2, file=2, all_threads=True)


class StopTrap:
    """Turns TERM and USR1 into a flag. A handler that the script had installed is still called."""

    def __init__(self) -> None:
        self.signalled = False
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if not self._previous and threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGUSR1)}

    def remove(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: Any) -> None:
        self.signalled = True
        if callable(previous := self._previous.get(number)):
            previous(number, frame)
