"""Tell the failure that ended an attempt from those that it caused in other ranks."""

from __future__ import annotations

import math
import time

from distcore.launch.model import Failure

#: A rank may catch its exception and go on, so its announcement expires after this many seconds unless it is repeated.
_ANNOUNCEMENT_LIFETIME = 10.0


class FailureLog:
    """The failures of one attempt.

    A rank announces an exception at once, because the ranks that lose it as a peer may well exit before it does.
    """

    def __init__(self) -> None:
        self._failures: list[Failure] = []
        #: The rank that was first to announce a failure, or "".
        self.announced = ""
        self._sent_at = 0.0
        self._expires_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._failures)

    def announce(self, name: str, sent_at: float, *, is_final: bool) -> bool:
        """Return whether this changed anything. A rank that is exiting cannot recover, so its announcement is final.

        Announcements from different nodes may arrive in any order, so ``sent_at``, the rank's wall clock, orders them.
        """
        now = time.monotonic()
        if self._failures:
            return False
        if now > self._expires_at or sent_at < self._sent_at:
            self.announced = name
            self._sent_at = sent_at
        elif name != self.announced or (not is_final and self._expires_at > now + _ANNOUNCEMENT_LIFETIME / 2):
            return False
        self._expires_at = math.inf if is_final else now + _ANNOUNCEMENT_LIFETIME
        return True

    def withdraw(self, name: str) -> bool:
        """Note that a rank has recovered from its exception. Return whether this changed anything."""
        if self._failures or name != self.announced:
            return False
        self.announced = ""
        self._expires_at = 0.0
        return True

    def add(self, failure: Failure) -> None:
        if failure.is_root_cause or time.monotonic() > self._expires_at:
            self.withdraw(self.announced)
        self._failures.append(failure)

    def has(self, name: str) -> bool:
        return any(failure.name == name for failure in self._failures)

    def cause(self) -> Failure | None:
        announced = [failure for failure in self._failures if failure.name == self.announced]
        return next(iter(announced or self._failures), None)
