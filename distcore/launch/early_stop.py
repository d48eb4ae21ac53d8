"""Remember a scheduler's TERM or USR1 that comes before any rank has started."""

from __future__ import annotations

import math
import signal
import time


class EarlyStop:
    """The stop signals that have come so far.

    The rendezvous gets ``grace`` more seconds to finish, and the ranks' first ``should_stop()`` is then true.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.signals: list[int] = []
        self._deadline = math.inf

    def trap(self, number: int) -> None:
        signal.signal(number, self._note)

    def _note(self, number: int, frame: object) -> None:
        self.signals.append(number)
        self._deadline = min(self._deadline, time.monotonic() + self._grace)

    def raise_if_overdue(self) -> None:
        if time.monotonic() > self._deadline:
            raise StoppedBeforeStart


class StoppedBeforeStart(Exception):
    """The job was told to stop, and the other nodes have not joined."""
