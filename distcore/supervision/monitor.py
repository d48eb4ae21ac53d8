"""A background thread in each rank that samples the training thread's stack and answers the launcher's requests."""

from __future__ import annotations

import atexit
import collections
import contextlib
import faulthandler
import itertools
import json
import os
import random
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Collection, Sequence
from types import FrameType
from typing import ClassVar, Protocol

from distcore.supervision import progress
from distcore.supervision.progress import PROGRESS, SAMPLES, Event, RankFiles
from distcore.supervision.stacks import UntilExit, exception_being_handled, frames_of, module_of
from distcore.supervision.stop_signals import only_distcore_handles

_SAMPLE_INTERVAL = 0.1
#: The largest share of a core, and so of the GIL, that sampling may use.
_SAMPLING_BUDGET = 0.0025
_BLOCKED_EXIT_TIMEOUT = 1.0
#: The function in which each debugger waits at its prompt, and a part of its module's name.
_DEBUGGER_PROMPTS = {"interaction": "db", "do_wait_suspend": "pydevd", "interact": "code", "mainloop": "IPython"}
#: Collectives whose names are ordinary words. They count only inside a framework's ``distributed`` package.
_AMBIGUOUS_COLLECTIVES = ("send", "recv", "reduce", "gather", "scatter")


class Notify(Protocol):
    """Sends an event to the launcher."""

    def __call__(self, event: Event, detail: str = "") -> None: ...


class Backend(Protocol):
    """What the monitor needs of a Strategy or a ScriptWatcher."""

    frameworks: ClassVar[Sequence[str]]
    compiler_modules: ClassVar[Collection[str]]

    def pending_collective(self) -> str | None: ...


class Monitor:
    """The thread that samples a rank, and the rank's account of the exception that it is handling."""

    def __init__(self, files: RankFiles, record: int, notify: Notify) -> None:
        self._files = files
        self._record = record
        self._notify = notify
        self._backend: Backend | None = None
        self._training_thread = threading.get_ident()
        self._taken = 0
        self._waiting = 0
        self._debugging_at = 0.0
        self._compiling_at = 0.0
        self._has_seen_pending_collective = False
        #: Where the latest samples since the rank's last progress found it.
        self._recent_lines: collections.deque[tuple[int, int]] = collections.deque(maxlen=50)
        self._is_handling_exception = False
        self._announced_at: float | None = None
        self._survived_exception_id = 0
        self._exit_code = 0
        self._exiting_since: float | None = None
        with contextlib.suppress(FileExistsError):
            os.mkfifo(files.requests, 0o600)
        self._requests = os.open(files.requests, os.O_RDWR | os.O_NONBLOCK)
        if signal.getsignal(progress.DUMP_SIGNAL) == signal.SIG_DFL:
            dump = os.open(files.stack_dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(progress.DUMP_SIGNAL, file=dump, all_threads=True)
        self._until_exit = UntilExit()
        self._thread = threading.Thread(target=self._run, name="distcore-monitor", daemon=True)
        self._thread.start()
        atexit.register(setattr, self, "_backend", None)  # a framework must not be called while Python shuts down
        self._write()

    def watch(self, backend: Backend, thread: int) -> None:
        self._backend = backend
        self._training_thread = thread
        self._exit_code = 0

    def stop_watching(self, error: BaseException | None) -> None:
        self._backend = None
        if isinstance(error, SystemExit):
            self._exit_code = error.code if isinstance(error.code, int) else 1

    def made_progress(self, being_handled: BaseException | None) -> None:
        """A rank that makes progress has recovered from its exception, even if it is still in the ``except`` block."""
        self._recent_lines.clear()
        self._survived_exception_id = id(being_handled)
        if self._announced_at is not None:
            self._announced_at = None
            self.stop_handling_exception()
            with contextlib.suppress(OSError):
                os.remove(self._files.exception)
            self._notify("recovered")

    def announce_exception(self, error: BaseException | None) -> bool:
        """Tell the launcher of an exception that is being handled. Return whether it is the outermost one.

        Only the outermost one's traceback is saved, since those that are raised while handling it are its consequences.
        """
        is_clean_exit = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        if error is None or is_clean_exit or id(error) == self._survived_exception_id:
            return False
        if self._announced_at is None or time.monotonic() - self._announced_at > 1:
            self._announced_at = time.monotonic()
            self._notify("failing")
        is_outermost = not self._is_handling_exception
        if is_outermost:
            self._is_handling_exception = True
            _replace_file(self._files.exception, "".join(traceback.format_exception(error)))
            self._write()
        return is_outermost

    def stop_handling_exception(self) -> None:
        """The traceback stays, in case the rank goes on to exit and is ended before it can print it."""
        self._is_handling_exception = False
        self._write()

    def _run(self) -> None:
        requests = select.poll()
        requests.register(self._requests, select.POLLIN)
        # A fixed interval could fall in step with the training loop. The script's own random stream is left alone.
        jitter = random.Random()
        interval = _SAMPLE_INTERVAL
        while True:
            has_request = requests.poll(1000 * interval * jitter.uniform(0.5, 1.5))
            cpu_before = time.thread_time()
            if has_request:  # also from a launcher that waits for this rank to exit
                with contextlib.suppress(Exception):
                    self._answer(os.read(self._requests, 64))
            self._until_exit.run(self._check_for_blocked_exit)
            self._until_exit.run(self._sample)
            interval = min(max(_SAMPLE_INTERVAL, (time.thread_time() - cpu_before) / _SAMPLING_BUDGET), 1)

    def _sample(self) -> None:
        frames = frames_of(self._training_thread)
        compilers = self._backend.compiler_modules if self._backend else ()
        for frame in frames:
            module = module_of(frame)
            debugger = _DEBUGGER_PROMPTS.get(frame.f_code.co_name)
            if debugger and debugger in module.partition(".")[0]:
                self._debugging_at = time.monotonic()
            elif module in compilers:
                self._compiling_at = time.monotonic()
        self._taken += 1
        if self._collective(frames):
            self._waiting += 1
            self._recent_lines.append((0, 0))
            self.announce_exception(exception_being_handled(self._training_thread))
        elif frames:
            self._recent_lines.append((id(frames[0].f_code), frames[0].f_lasti))
            # A backend with no record of its collectives may be waiting whenever the rank is inside the framework.
            if not self._has_seen_pending_collective and self._is_in_framework(frames):
                self._waiting += 1
        self._write()

    def _collective(self, frames: Sequence[FrameType]) -> str | None:
        pending = self._backend.pending_collective() if self._backend else None
        if pending:
            self._has_seen_pending_collective = True
            return pending
        for frame in frames:
            name = frame.f_code.co_name
            if progress.is_collective(name) or (name in _AMBIGUOUS_COLLECTIVES and "distributed" in module_of(frame)):
                return name
        return None

    def _is_in_framework(self, frames: Sequence[FrameType]) -> bool:
        frameworks = self._backend.frameworks if self._backend else ()
        return bool(frames) and module_of(frames[0]).partition(".")[0] in frameworks

    def _answer(self, requests: bytes) -> None:
        if progress.REQUEST_EXIT in requests and only_distcore_handles(signal.SIGTERM):
            os.kill(os.getpid(), signal.SIGKILL)  # what TERM would have done, had it not been trapped for should_stop()
        if progress.REQUEST_STACK in requests:
            frames = frames_of(self._training_thread)
            answer = {
                "frames": [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames[::-1]],
                "collective": self._collective(frames),
                "is_in_framework": self._is_in_framework(frames),
                "is_running": self._is_running(),
            }
            _replace_file(self._files.stack, json.dumps(answer))

    def _is_running(self) -> bool:
        """Whether the rank still moves. The earlier samples may show only how it got to where it is stuck."""
        lines = list(self._recent_lines)
        later = lines[len(lines) // 2 :]
        moves = [before for before, after in itertools.pairwise(later) if before != after]
        return len(moves) > max(len(later) / 5, 1)

    def _check_for_blocked_exit(self) -> None:
        """After a failure, Python waits for every thread that is not a daemon, and the other ranks would wait too."""
        error = getattr(sys, "last_value", None)
        if error is None and not self._exit_code:
            return
        frames = frames_of(threading.main_thread().ident)
        if not frames or (module_of(frames[-1]), frames[-1].f_code.co_name) != ("threading", "_shutdown"):
            return
        self._exiting_since = self._exiting_since or time.monotonic()
        if time.monotonic() - self._exiting_since > _BLOCKED_EXIT_TIMEOUT:
            self._notify("cannot exit", str(1 if error else self._exit_code))
            self._exiting_since = float("inf")

    def _write(self) -> None:
        ids = (os.getpid(), self._thread.native_id)
        times = (self._debugging_at, self._compiling_at)
        data = SAMPLES.pack(*ids, self._taken, self._waiting, *times, self._is_handling_exception)
        with contextlib.suppress(OSError):
            os.pwrite(self._record, data, PROGRESS.size)


def _replace_file(path: str, text: str) -> None:
    with contextlib.suppress(OSError):
        with open(f"{path}.new", "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
        os.replace(f"{path}.new", path)
