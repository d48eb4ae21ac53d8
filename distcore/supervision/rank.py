"""A rank's side of ``distcore run``: reporting events and progress. With no launcher, these functions do nothing.

Reports only help the launcher to explain what happens, so a report that cannot be written is never an error.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING

from distcore.supervision.progress import Event

if TYPE_CHECKING:
    from distcore.supervision.monitor import Backend
    from distcore.supervision.reporter import Reporter

#: The launcher's named pipe, and its name for this process.
EVENTS = "DISTCORE_EVENTS"
PROCESS = "DISTCORE_PROCESS"
JOIN_TIMEOUT = "DISTCORE_JOIN_TIMEOUT"
DEFAULT_JOIN_TIMEOUT = 600.0

_reporter: Reporter | None = None
#: A watcher's thread may start the reporter while the script's own does.
_reporter_lock = threading.Lock()
_script_reports = False
_is_forked_helper = False


def notify(event: Event, detail: str = "") -> None:
    """Send an event to the launcher."""
    with contextlib.suppress(KeyError, OSError):
        line = "\t".join([event, os.environ[PROCESS], str(time.time()), " ".join(detail[:400].split())])
        pipe = os.open(os.environ[EVENTS], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{line}\n".encode(errors="replace"))
        finally:
            os.close(pipe)


def launcher_directory() -> str | None:
    """The job's private folder, if ``distcore run`` started this process."""
    return os.path.dirname(os.environ.get(EVENTS, "")) or None


def reporter() -> Reporter | None:
    """This process's reporter, which is started on first use."""
    global _reporter
    if _reporter is not None or _is_forked_helper or PROCESS not in os.environ:
        return _reporter
    directory = launcher_directory()
    if directory is None:
        return None
    from distcore.supervision.reporter import Reporter

    with _reporter_lock, contextlib.suppress(OSError):
        if _reporter is None:
            _reporter = Reporter(directory, os.environ[PROCESS], notify)
            os.register_at_fork(after_in_child=_stop_reporting)
            sys.excepthook = functools.partial(_report_uncaught, sys.excepthook)
    return _reporter


def script_reports() -> bool:
    """Whether the script has called ``setup()`` or reported progress, and so needs no ``ScriptWatcher``."""
    return _script_reports


def _reporter_for_script() -> Reporter | None:
    global _script_reports
    _script_reports = True
    current = reporter()
    if current and current.is_inferred:
        current.stop_inferring()
    return current


def _report_uncaught(
    excepthook: Callable[..., object], kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """For a script that has no ``with strategy:``, this is the first chance to tell the launcher of its failure."""
    if _reporter and error is getattr(sys, "last_value", None):  # a script may also call the hook just to print
        _reporter.uncaught(error)
    excepthook(kind, error, traceback)


def _stop_reporting() -> None:
    """A forked helper, such as a data loader's worker, must not report in the rank's name."""
    global _reporter, _is_forked_helper
    _reporter = None
    _is_forked_helper = True


def report_joining(backend: Backend) -> None:
    current = _reporter_for_script()
    if current:
        current.begin(backend)
    notify("joining")


def report_joined() -> None:
    if _reporter:
        _reporter.joined()
    notify("joined")


def report_left(error: BaseException | None) -> None:
    """This rank is no longer in the job. ``error`` is what made it leave, if anything did."""
    if _reporter:
        _reporter.left(error)


def report_progress(step: int | None = None) -> None:
    """Note that this rank has moved on; ``step`` is the number of updates so far, where the caller knows it."""
    current = _reporter_for_script()
    if current:
        current.progress(step)


@contextlib.contextmanager
def activity(name: str, *, on_every_rank: bool = True) -> Iterator[None]:
    """Mark work that may take far longer than a step without being a hang, such as ``"saving"``.

    Work that is ``on_every_rank`` gets the extra time only once every rank has reached it.
    """
    current = reporter()
    with current.activity(name, on_every_rank, sys.exc_info()[1]) if current else contextlib.nullcontext():
        yield


def print_stack_on_request() -> None:
    """Answer the launcher's USR2 with every thread's stack, unless the script has its own use for the signal."""
    if EVENTS in os.environ and signal.getsignal(signal.SIGUSR2) == signal.SIG_IGN:
        import faulthandler

        faulthandler.register(signal.SIGUSR2, file=2, all_threads=True)
