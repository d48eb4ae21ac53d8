"""Report the progress of a script that does not import distcore."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import ClassVar

from distcore.supervision import rank
from distcore.supervision.reporter import Reporter
from distcore.supervision.stacks import UntilExit, frames_of, module_of

#: The seconds between looks at the script: while it takes steps, and while it does not.
_INTERVAL = 0.5
_INTERVAL_BETWEEN_STEPS = 0.1
#: Frameworks import much of themselves on first use, which can take minutes on a shared file system.
_IMPORT_FUNCTION = "importlib._bootstrap._find_and_load"


class ScriptWatcher(ABC):
    """Infers a script's progress from what it does with a framework. A backend names one in ``script_watcher``.

    ``distcore run`` starts it in each rank, as soon as the script has imported the framework. It steps aside once the
    script calls ``setup()`` or reports progress itself. Functions are named as ``module.function``.
    """

    #: As in ``Strategy``.
    frameworks: ClassVar[Sequence[str]] = ()
    compiler_modules: ClassVar[Collection[str]] = ()
    #: The functions in which a rank waits for the others to join.
    joining_functions: ClassVar[Collection[str]] = ()
    #: Each new call of one of these, such as a model's forward pass, shows that the rank has not hung.
    working_functions: ClassVar[Collection[str]] = ()
    #: The functions that may take far longer than a step, each with a name for what it does, such as ``"saving"``.
    slow_functions: ClassVar[Mapping[str, str]] = {}

    def __init__(self) -> None:
        self._thread = threading.main_thread().ident
        self._reporter: Reporter | None = None
        self._lock = threading.Lock()
        self._is_joining = False
        self._was_joined = False
        self._has_exited = False
        self._last_step_at = 0.0
        self._collectives = 0
        self._activity: str | None = None
        self._activity_context = contextlib.ExitStack()

    @abstractmethod
    def install(self) -> None:
        """Hook into the framework, so that ``report_step`` is called after each update."""

    def has_joined(self) -> bool:
        """Whether this process is in a group with the other ranks now."""
        return False

    def pending_collective(self) -> str | None:
        """As in ``Strategy``."""
        return None

    def count_collectives(self) -> int:
        """A number that changes whenever a collective finishes."""
        return 0

    def reason_to_fail(self) -> str | None:
        """Why the job must not count as a success, if it must not. It is asked as the script exits."""
        return None

    @property
    def is_active(self) -> bool:
        """False once the script reports its own progress, or has ended."""
        return not (rank.script_reports() or self._has_exited)

    def start(self) -> None:
        """Begin to watch this process."""
        self.install()
        atexit.register(self._at_exit)
        threading.Thread(target=self._run, args=(UntilExit(),), name="distcore-watcher", daemon=True).start()

    def report_step(self, step: int, *, counts_earlier_attempts: bool) -> None:
        """Report an update.

        Args:
            step: The number of updates so far.
            counts_earlier_attempts: Whether that includes those from before a restart.
        """
        if not self.is_active:
            return
        self._thread = threading.get_ident()
        reporter = self._reporter or self._begin()
        if reporter is None:
            return
        if self._is_joining:
            self._end_joining(reporter)
        if self._activity:  # it has ended since the last look, and a rank that froze now would seem to be in it
            self._set_activity(reporter, None)
        if not counts_earlier_attempts:
            reporter.count_steps_from_here()
        self._last_step_at = time.monotonic()
        reporter.progress(step)

    def _begin(self) -> Reporter | None:
        with self._lock:
            reporter = rank.reporter()
            if self._reporter is None and reporter is not None and self.is_active:
                reporter.is_inferred = True
                reporter.begin(self, self._thread)
                self._is_joining = True
                self._reporter = reporter
            return self._reporter

    def _end_joining(self, reporter: Reporter) -> None:
        self._is_joining = False
        reporter.joined()

    def _leave(self) -> None:
        with self._lock:
            if self._reporter is not None:
                self._reporter.left(None)
                self._reporter = None

    def _at_exit(self) -> None:
        if not self.is_active:
            return
        self._has_exited = True
        self._leave()
        reason = self.reason_to_fail()
        if reason:
            rank.notify("invalid", reason)

    def _run(self, until_exit: UntilExit) -> None:
        with self._activity_context:
            while self.is_active:
                is_between_steps = time.monotonic() - self._last_step_at > _INTERVAL
                until_exit.run(functools.partial(self._look, is_between_steps))
                looks_often = self._reporter is not None and (is_between_steps or self._activity is not None)
                time.sleep(_INTERVAL_BETWEEN_STEPS if looks_often else _INTERVAL)

    def _look(self, is_between_steps: bool) -> None:
        # From the outermost inwards.
        calls = [(f"{module_of(frame)}.{frame.f_code.co_name}", frame) for frame in reversed(frames_of(self._thread))]
        has_joined = self.has_joined()
        if self._was_joined and not has_joined:  # what a script does after that, such as an upload, is its own affair
            self._leave()
        self._was_joined = has_joined
        is_joining = any(name in self.joining_functions for name, _ in calls)
        if self._reporter is None and (has_joined or is_joining):
            self._begin()
        reporter = self._reporter
        if reporter is None or not self.is_active:
            return
        if self._is_joining and not is_joining:
            self._end_joining(reporter)
        activity = next((self.slow_functions[name] for name, _ in calls if name in self.slow_functions), None)
        self._set_activity(reporter, activity)
        working = [frame for name, frame in calls if name in self.working_functions or name == _IMPORT_FUNCTION]
        if is_between_steps and self._has_worked(working):
            reporter.still_alive()

    def _set_activity(self, reporter: Reporter, activity: str | None) -> None:
        with self._lock:
            if activity == self._activity:
                return
            self._activity = activity
            self._activity_context.close()
            if activity:
                self._activity_context.enter_context(reporter.activity(activity, False, None))

    def _has_worked(self, working_frames: Sequence[FrameType]) -> bool:
        """Whether a working function has been called, or a collective has finished, since the last look."""
        # A frame's id is reused, and holding the frame would keep its tensors alive. So each frame that has been seen
        # is marked with this flag, which otherwise only makes a debugger step over that one call of the framework.
        has_new_call = any(frame.f_trace_lines for frame in working_frames)
        for frame in working_frames:
            frame.f_trace_lines = False
        collectives_before = self._collectives
        self._collectives = self.count_collectives()
        return has_new_call or self._collectives != collectives_before
