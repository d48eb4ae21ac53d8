"""Turn a scheduler's TERM or USR1 into a flag that ``should_stop()`` can read."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType

from distcore.supervision.progress import STOP_SIGNALS

#: How long TERM waits for the first ``should_stop()``. A script that never polls must still be ended by it.
_SECONDS_UNTIL_FIRST_POLL = 30.0

_Disposition = Callable[[int, FrameType | None], object] | int | None
#: A script may have several strategies, and it is enough that it polls any of them.
_polled_traps: weakref.WeakSet[StopTrap] = weakref.WeakSet()


class _Handler:
    """A signal handler that calls back, and then calls the handler that the script had installed."""

    def __init__(self, number: int, on_signal: Callable[[int], None]) -> None:
        self.number = number
        self._on_signal = on_signal
        self.previous: _Disposition = signal.getsignal(number)
        signal.signal(number, self)
        if self.previous == signal.SIG_IGN:
            _ignore_at_exit(number)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._on_signal(number)
        if callable(self.previous):
            self.previous(number, frame)

    def remove(self) -> None:
        current: object = signal.getsignal(self.number)
        if current is self:
            signal.signal(self.number, signal.SIG_DFL if self.previous is None else self.previous)


class StopTrap:
    """One strategy's handlers for the stop signals, and whether one has come."""

    def __init__(self) -> None:
        self._was_signalled = False
        self._has_postponed_term = False
        self._is_kept = False
        self._handlers: list[_Handler] = []
        self._poll_deadline: threading.Timer | None = None

    def install(self) -> None:
        """Trap the signals, again if the script has replaced the handlers. Only the main thread can do so."""
        if threading.current_thread() is not threading.main_thread():
            return
        from distcore.supervision.loader_workers import protect_loader_workers  # multiprocessing is slow to import

        protect_loader_workers()
        _untrap_term_in_forks()
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            if handler in self._handlers:
                signal.signal(number, handler)  # Python cannot see whether native code has replaced it
            else:
                self._handlers.append(_Handler(number, self._on_signal))

    def poll(self, stop_file: str | None) -> bool:
        """Whether a signal has come. ``stop_file`` exists if the launcher got one before this process could."""
        if self not in _polled_traps or not self._handlers:
            _polled_traps.add(self)
            self.install()
            self._was_signalled |= stop_file is not None and os.path.exists(stop_file)
        return self._was_signalled

    def end_polling(self, keep_trapping: bool) -> None:
        _polled_traps.discard(self)
        if not keep_trapping:
            self.remove()
        if self._has_postponed_term:
            self._start_poll_deadline()

    def keep_until_exit(self) -> None:
        """Leave the handlers in place for good."""
        for handler in self._handlers:
            _ignore_at_exit(handler.number)
        self._is_kept = True

    def remove(self) -> None:
        _polled_traps.discard(self)
        if self._poll_deadline:
            self._poll_deadline.cancel()
            self._poll_deadline = None
        while self._handlers and not self._is_kept and threading.current_thread() is threading.main_thread():
            self._handlers.pop().remove()

    def _on_signal(self, number: int) -> None:
        self._was_signalled = True
        if number == signal.SIGTERM and only_distcore_handles(number):
            self._has_postponed_term = True
            self._start_poll_deadline()

    def _start_poll_deadline(self) -> None:
        if not _polled_traps and not (self._poll_deadline and self._poll_deadline.is_alive()):
            self._poll_deadline = threading.Timer(_SECONDS_UNTIL_FIRST_POLL, self._exit_unless_polled)
            self._poll_deadline.daemon = True
            self._poll_deadline.start()

    def _exit_unless_polled(self) -> None:
        if not _polled_traps:
            os._exit(128 + signal.SIGTERM)


@functools.cache
def _ignore_at_exit(number: int) -> None:
    """As Python exits, it gives each signal that has a handler its default action, which would kill the process."""
    atexit.register(signal.signal, number, signal.SIG_IGN)


def only_distcore_handles(number: int) -> bool:
    """Whether the signal is trapped here, and would otherwise end the process."""
    handler: _Disposition = signal.getsignal(number)
    is_trapped = isinstance(handler, _Handler)
    while isinstance(handler, _Handler):
        handler = handler.previous
    return is_trapped and handler == signal.SIG_DFL


@functools.cache
def _untrap_term_in_forks() -> None:
    """A fork inherits the trap, and ``Pool.terminate()`` would then wait for ever for its workers to die."""
    state = threading.local()

    def block() -> None:  # a TERM that came between the fork and the child's reset would be lost
        state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, state.mask)

    def untrap() -> None:
        while isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
            handler.remove()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=untrap)
