"""A minimal event loop. asyncio takes longer to import than a job takes to start, and does not survive a fork."""

from __future__ import annotations

import selectors
import time
from collections.abc import Callable, Hashable

Callback = Callable[[], object]


class Loop:
    """Calls back when a file is ready or a timer is due."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: dict[Hashable, tuple[float, Callback]] = {}

    def watch(self, fd: int, callback: Callback, writable: bool = False) -> None:
        if fd not in self._selector.get_map():
            self._selector.register(fd, selectors.EVENT_WRITE if writable else selectors.EVENT_READ, callback)

    def unwatch(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def after(self, name: Hashable, seconds: float, callback: Callback) -> None:
        """Set the timer ``name``, unless it is already set to fire sooner."""
        due = time.monotonic() + seconds
        if name not in self._timers or due < self._timers[name][0]:
            self._timers[name] = (due, callback)

    def cancel(self, *names: Hashable) -> None:
        for name in names:
            self._timers.pop(name, None)

    def run_until(self, is_done: Callable[[], object], seconds: float | None = None) -> None:
        """Handle events until ``is_done()``, or for at most ``seconds``. With no timer set, waiting uses no CPU."""
        if seconds is not None:
            self.after(is_done, seconds, lambda: None)
        while not is_done() and (seconds is None or is_done in self._timers):
            due = min((due for due, _ in self._timers.values()), default=None)
            for key, _ in self._selector.select(None if due is None else min(due - time.monotonic(), 86400)):
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            for name in [name for name, (due, _) in self._timers.items() if due <= time.monotonic()]:
                timer = self._timers.pop(name, None)
                if timer:
                    timer[1]()
        self.cancel(is_done)

    def close(self) -> None:
        self._selector.close()
