"""Keep this rank's progress record up to date for the launcher."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from distcore.supervision.monitor import Backend, Monitor, Notify
from distcore.supervision.progress import PROGRESS, Phase, RankFiles


class Reporter:
    """The writer of one rank's progress record."""

    def __init__(self, directory: str, name: str, notify: Notify) -> None:
        files = RankFiles.of(directory, name)
        self._notify = notify
        # A file that is mapped into memory would be faster still, but on a full disk it can raise SIGBUS.
        self._record = os.open(files.progress, os.O_WRONLY | os.O_CREAT, 0o600)
        self._monitor = Monitor(files, self._record, notify)
        self._reports = 0
        self._step = -1
        self._phase = Phase.TRAINING
        self._first_step_at = 0.0
        self._first_step = -1
        # A report without a step number may come before the first step, so only the second shows that a step ended.
        self._reports_until_first_step = 2
        self._activities: list[tuple[str, Phase]] = []
        self.is_inferred = False
        self._write()
        notify("reporting")

    def begin(self, backend: Backend, thread: int | None = None) -> None:
        """The rank is joining the job. ``thread`` is the one that will train, by default the calling one."""
        self._monitor.watch(backend, thread or threading.get_ident())
        self._phase = Phase.JOINING
        self._first_step_at = 0.0
        self._reports_until_first_step = 2
        self._write()

    def joined(self) -> None:
        self._phase = Phase.TRAINING
        self._write()

    def left(self, error: BaseException | None) -> None:
        self._monitor.stop_watching(error)
        self._phase = Phase.LEFT
        self._write()

    def uncaught(self, error: BaseException) -> None:
        """Python is about to print this exception and exit, which may take long or never finish."""
        if self._monitor.announce_exception(error):
            self._monitor.stop_handling_exception()
        atexit.register(self._notify, "exiting")  # the last to be registered runs first

    def stop_inferring(self) -> None:
        """Forget the steps that a watcher counted, now that the script reports its own."""
        self.is_inferred = False
        self._phase = Phase.TRAINING
        self._step = -1
        self._first_step = -1

    def count_steps_from_here(self) -> None:
        """Note that the steps to come are not numbered from the start of the whole run."""
        self._first_step = 0

    def still_alive(self) -> None:
        """Note work that is not a step, and so only shows that the rank has not hung."""
        self._write()

    def progress(self, step: int | None) -> None:
        self._reports += 1
        if step is not None:
            self._step = int(step)
        if self._phase == Phase.AFTER_ACTIVITY:
            self._phase = Phase.TRAINING
        if not self._first_step_at and not self._activities:
            self._reports_until_first_step -= 1
            if step or self._reports_until_first_step <= 0:
                self._first_step_at = time.monotonic()
        if step and self._first_step < 0:
            self._first_step = self._step
        self._monitor.made_progress(sys.exc_info()[1])
        self._write()

    @contextlib.contextmanager
    def activity(self, name: str, on_every_rank: bool, being_handled: BaseException | None) -> Iterator[None]:
        entry = (name, Phase.IN_SHARED_ACTIVITY if on_every_rank else Phase.IN_OWN_ACTIVITY)
        started_at = time.monotonic()
        self._activities.append(entry)
        self._write()
        # In `finally: engine.save()`, the mismatched collective may abort the process before any traceback is printed.
        is_outermost = self._monitor.announce_exception(being_handled)
        try:
            yield
            if is_outermost:
                self._monitor.stop_handling_exception()
        finally:
            self._activities.remove(entry)
            if self._phase == Phase.TRAINING:
                self._phase = Phase.AFTER_ACTIVITY
            self._reports_until_first_step = 3  # an Engine's loop may poll both before and inside its first iteration
            self._write()
            if self._first_step_at and not self._activities:
                self._notify("spent", f"{time.monotonic() - started_at:.3f} {name}")

    def _write(self) -> None:
        name, phase = self._activities[0] if self._activities else ("", self._phase)
        values = (self._reports, self._step, phase, self._first_step_at, self._first_step, name.encode())
        try:  # noqa: SIM105  # contextlib.suppress would double the cost of a report
            os.pwrite(self._record, PROGRESS.pack(time.monotonic(), *values, self.is_inferred), 0)
        except OSError:
            pass
