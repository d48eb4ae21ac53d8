"""Find out what this node's ranks are doing: cheaply from their progress records, or in full by asking for stacks."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from distcore.launch.loop import Loop
from distcore.launch.process import tree
from distcore.launch.process.children import Child, Children
from distcore.supervision.progress import DUMP_SIGNAL, REQUEST_STACK, Phase, is_collective, read_record

_ANSWER_TIMEOUT = 1.0
_DUMP_TIMEOUT = 0.4
_POLL_INTERVAL = 0.02
_INNERMOST_FRAMES = 4
_USER_FRAMES = 4
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARY_PATH = re.compile(r"/(site|dist)-packages/|/lib/python3[^/]*/|^<frozen |/distcore(_\w+)?/")

#: A file, a line and a function.
Frame = tuple[str, int, str]
#: "blocked" cannot run Python, "unknown" has not joined the job, and "unreachable" is on a silent node.
State = Literal["alive", "blocked", "stopped", "traced", "exited", "unknown", "unreachable"]
_STOPPED_STATES: dict[str, State] = {tree.STOPPED: "stopped", tree.TRACED: "traced"}


class RankStatus(NamedTuple):
    """A rank's progress record, in a form that can be sent to the main node."""

    name: str
    host: str
    #: Seconds since it last made progress, or was at a debugger's prompt.
    idle: float
    reports: int
    step: int
    phase: int
    activity: str
    is_starting: bool
    is_compiling: bool
    is_handling_exception: bool
    #: How many samples its monitor thread has taken, and in how many it was waiting for other ranks.
    samples: int
    waiting_samples: int
    #: Whether a watcher reports for a script that does not.
    is_inferred: bool = False


class RankReport(NamedTuple):
    """What a rank was doing when it was asked."""

    name: str
    host: str
    state: State
    idle: float = float("inf")
    reports: int = 0
    step: int = -1
    collective: str | None = None
    is_in_framework: bool = False
    #: Whether recent samples found it at different lines.
    is_running: bool = False
    stack: Sequence[str] = ()
    exception: str = ""


def read_statuses(children: Children) -> list[RankStatus]:
    statuses = []
    running = set(children.running)
    now = time.monotonic()
    for child in children.workers:
        record = read_record(child.files.progress)
        if record:
            progress, samples = record
            last_active_at = max(progress.updated_at, samples.debugging_at, children.resumed_at)
            status = RankStatus(
                name=child.name,
                host=socket.gethostname(),
                idle=0 if children.are_suspended else round(max(now - last_active_at, 0), 3),
                reports=progress.reports,
                step=progress.step,
                phase=progress.phase if child in running else Phase.LEFT,
                activity=progress.activity.rstrip(b"\0").decode(errors="ignore"),
                is_starting=not progress.first_step_at,
                is_compiling=samples.compiling_at > progress.updated_at,
                is_handling_exception=samples.is_handling_exception,
                samples=samples.taken,
                waiting_samples=samples.waiting,
                is_inferred=progress.is_inferred,
            )
            statuses.append(status)
    return statuses


class StackProbe:
    """Asks every local rank for its stack, and calls back with their reports.

    A rank's monitor thread normally answers. If the rank holds the GIL in C, a signal makes it dump its stack instead.
    A stopped rank has to be resumed briefly for that, which is done only if ``may_wake`` is true.
    """

    def __init__(
        self, loop: Loop, children: Children, may_wake: bool, on_done: Callable[[list[RankReport]], None]
    ) -> None:
        self._loop = loop
        self._may_wake = may_wake
        self._on_done = on_done
        self._reports: dict[Child, RankReport] = {}
        #: The ranks whose answer is awaited, with the ids of the process and of its monitor thread.
        self._awaited: dict[Child, tuple[int, int]] = {}
        self._deadline = time.monotonic() + _ANSWER_TIMEOUT
        statuses = {status.name: status for status in read_statuses(children)}
        running = set(children.running)
        own_processes = set(tree.descendants())
        for child in children.workers:
            report = RankReport(child.name, socket.gethostname(), "unknown" if child in running else "exited")
            status = statuses.get(child.name)
            if status:
                report = report._replace(idle=status.idle, reports=status.reports, step=status.step)
            record = read_record(child.files.progress)
            if record and child in running:
                # A rank in a container's PID namespace reports ids that are not valid here.
                _, samples = record
                is_ours = samples.pid in own_processes
                self._awaited[child] = (samples.pid, samples.monitor_thread_id) if is_ours else (child.pid, child.pid)
                report = report._replace(exception=child.last_exception() if samples.is_handling_exception else "")
                with contextlib.suppress(OSError):
                    os.remove(child.files.stack)
                child.request(REQUEST_STACK)
            self._reports[child] = report
        self._loop.after(self, _POLL_INTERVAL, self._read_answers)

    def cancel(self) -> None:
        self._loop.cancel(self)

    def _read_answers(self) -> None:
        for child in list(self._awaited):
            with contextlib.suppress(OSError, ValueError), open(child.files.stack, encoding="utf-8") as file:
                answer = json.load(file)
                stack = _shorten(answer.pop("frames"))
                self._reports[child] = self._reports[child]._replace(state="alive", stack=stack, **answer)
                child.is_unresponsive = False
                del self._awaited[child]
        if not self._awaited:
            self._on_done(list(self._reports.values()))
        elif time.monotonic() < self._deadline:
            self._loop.after(self, _POLL_INTERVAL, self._read_answers)
        else:
            self._request_dumps()

    def _request_dumps(self) -> None:
        for child, (pid, thread_id) in self._awaited.items():
            child.is_unresponsive = True
            state = tree.state_of(pid)
            self._reports[child] = self._reports[child]._replace(state=_STOPPED_STATES.get(state, "blocked"))
            with contextlib.suppress(OSError):
                os.truncate(child.files.stack_dump, 0)
            if state not in (tree.STOPPED, tree.TRACED):
                # Linux delivers this to the monitor thread, so no system call of the training thread is interrupted.
                tree.send(thread_id if sys.platform == "linux" else pid, DUMP_SIGNAL)
            elif state == tree.STOPPED and self._may_wake:
                tree.send(pid, DUMP_SIGNAL)  # the main thread handles it before it takes another step
                tree.send(pid, signal.SIGCONT)
        self._deadline = time.monotonic() + _DUMP_TIMEOUT
        self._loop.after(self, _POLL_INTERVAL, self._read_dumps)

    def _read_dumps(self) -> None:
        for child, (pid, _) in list(self._awaited.items()):
            frames = _main_thread_frames(child.files.stack_dump)
            if frames:
                collective = next((function for _, _, function in frames if is_collective(function)), None)
                self._reports[child] = self._reports[child]._replace(
                    stack=_shorten(frames), collective=collective, is_in_framework="-packages/" in frames[-1][0]
                )
            if self._reports[child].state == "stopped" and (frames or time.monotonic() > self._deadline):
                tree.send(pid, signal.SIGSTOP)
                del self._awaited[child]
        if self._awaited and time.monotonic() <= self._deadline:
            self._loop.after(self, _POLL_INTERVAL, self._read_dumps)
        else:
            self._on_done(list(self._reports.values()))


def _main_thread_frames(path: str) -> list[Frame]:
    """faulthandler writes the main thread last, and each stack from the innermost frame outwards."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            last_thread = file.read().rpartition("(most recent call first):")[2]
    except OSError:
        return []
    return [(file, int(line), function) for file, line, function in reversed(_DUMPED_FRAME.findall(last_thread))]


def _shorten(frames: Sequence[Frame]) -> list[str]:
    """Keep the user's own last frames and the innermost ones, in the order of a traceback."""
    launcher = [index for index, (_, _, function) in enumerate(frames) if function == "run_preloaded"]
    frames = frames[launcher[0] + 1 :] if launcher else frames
    users = [index for index, (path, _, _) in enumerate(frames) if not _LIBRARY_PATH.search(path)]
    kept = sorted({*users[-_USER_FRAMES:], *range(len(frames))[-_INNERMOST_FRAMES:]})
    lines = []
    for previous, index in zip([-1, *kept], kept, strict=False):
        path, line, function = frames[index]
        if index > previous + 1:
            lines.append("...")
        lines.append(f'File "{path.rpartition("-packages/")[2][-200:]}", line {line}, in {function[:100]}')
    return lines
