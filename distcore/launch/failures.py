"""Tell the failure that ended an attempt from those that it caused in other ranks."""

from __future__ import annotations

import time

from distcore.launch.model import Failure

#: A rank may catch its exception and go on, so its announcement counts for only this long.
_ANNOUNCEMENT_LIFETIME = 10.0


class FailureLog:
    """A rank that raises announces it at once, because the ranks that it takes down may well exit before it does."""

    def __init__(self) -> None:
        self._failures: list[Failure] = []
        #: The rank that was first to announce a failure, or "".
        self.announced = ""
        self._announced_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._failures)

    def announce(self, name: str) -> bool:
        """Return whether it counts: it does unless another rank was earlier."""
        if self._failures or (name != self.announced and self._is_announcement_recent()):
            return False
        if name == self.announced and time.monotonic() - self._announced_at < _ANNOUNCEMENT_LIFETIME / 2:
            return False
        self.announced, self._announced_at = name, time.monotonic()
        return True

    def add(self, failure: Failure) -> None:
        if not self._failures and (failure.is_root_cause or not self._is_announcement_recent()):
            self.announced = ""
        self._failures.append(failure)

    def has(self, name: str) -> bool:
        return any(failure.name == name for failure in self._failures)

    def cause(self) -> Failure | None:
        announced = [failure for failure in self._failures if failure.name == self.announced]
        return next(iter(announced or self._failures), None)

    def _is_announcement_recent(self) -> bool:
        return bool(self.announced) and time.monotonic() - self._announced_at <= _ANNOUNCEMENT_LIFETIME
