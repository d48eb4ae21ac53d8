"""The processes of one attempt on this node: starting them, signalling them, and cleaning up after them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from distcore.errors import LaunchError
from distcore.launch.loop import Loop
from distcore.launch.model import Command, Settings
from distcore.launch.process import tree
from distcore.launch.process.output import Stream
from distcore.launch.process.sinks import Output
from distcore.launch.process.spawn import spawn
from distcore.supervision.progress import REQUEST_EXIT, RankFiles, read_record

_LEFTOVER_GRACE = 0.3
_TRACEBACK_LINES = 150


@dataclass(eq=False)
class Child:
    """One process that the launcher has started."""

    command: Command
    files: RankFiles
    stdout: Stream
    stderr: Stream
    pid: int = 0
    #: Whether it has reached ``setup()``.
    has_reached_setup: bool = False
    #: Whether the launcher has told it to end, after which its exit code says nothing about the job.
    was_terminated: bool = False
    #: Whether it could not run Python when it was last asked for its stack.
    is_unresponsive: bool = False
    #: Why it has failed even if it exits 0, as its watcher has found.
    reason_to_fail: str = ""

    @property
    def name(self) -> str:
        return self.command.name

    def request(self, what: bytes) -> None:
        """Send a request to the process's monitor thread, if it has one."""
        with contextlib.suppress(OSError):
            pipe = os.open(self.files.requests, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, what)
            finally:
                os.close(pipe)

    def is_saving(self) -> bool:
        record = read_record(self.files.progress)
        return record is not None and record[0].activity.rstrip(b"\0") == b"saving"

    def is_handling_exception(self) -> bool:
        record = read_record(self.files.progress)
        return record is not None and record[1].is_handling_exception

    def last_exception(self) -> str:
        """The traceback of the last exception that it announced, unless it has made progress since."""
        try:
            with open(self.files.exception, encoding="utf-8", errors="replace") as file:
                return "\n".join(line[:400] for line in file.read().splitlines()[-_TRACEBACK_LINES:])
        except OSError:
            return ""


class Children:
    """All of this node's processes in one attempt."""

    def __init__(self, loop: Loop, output: Output, settings: Settings, directory: str) -> None:
        self._loop = loop
        self._output = output
        self._settings = settings
        self._directory = directory
        self._by_name: dict[str, Child] = {}
        self._running: dict[int, Child] = {}
        self.were_killed = False
        self.are_suspended = False
        self.resumed_at = 0.0

    @property
    def running(self) -> list[Child]:
        return list(self._running.values())

    @property
    def workers(self) -> list[Child]:
        """Including those that have exited."""
        return [child for child in self._by_name.values() if child.command.is_worker]

    def named(self, name: str) -> Child | None:
        return self._by_name.get(name)

    def start(self, commands: Sequence[Command], is_only_process: bool) -> None:
        for command in commands:
            try:
                self._start(command, is_only_process)
            except OSError as error:
                self.kill()
                raise LaunchError(f"cannot start {command.name}: {error}") from None

    def _start(self, command: Command, is_only_process: bool) -> None:
        prefix = f"[{command.name}] " if self._settings.prefix and not is_only_process else ""
        log = self._output.log_of(command.name)
        stdout, stderr = (
            Stream(
                self._loop,
                None if fd in command.hidden_streams else sink,
                prefix,
                log,
                is_only_process=is_only_process,
                shows_prompts=command.takes_stdin,
            )
            for fd, sink in ((1, self._output.stdout), (2, self._output.stderr))
        )
        child = Child(command, RankFiles.of(self._directory, command.name), stdout, stderr)
        self._by_name[command.name] = child
        child.pid = spawn(command, stdout.child_end, stderr.child_end, bool(self._settings.preload))
        os.close(stdout.child_end)
        os.close(stderr.child_end)
        self._running[child.pid] = child

    def close_in_fork(self) -> None:
        for child in self._by_name.values():
            child.stdout.close_without_writing()
            child.stderr.close_without_writing()

    def reap(self) -> list[tuple[Child, int]]:
        """The children that have exited since the last call, with their exit codes, the likeliest cause first."""
        exited = []
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                child = self._running.pop(result[0], None)
                if child:
                    child.stdout.drain()
                    child.stderr.drain()
                    exited.append((child, os.waitstatus_to_exitcode(result[1])))
        # A rank that loses a peer raises or aborts, so of those that exited together, these come last.
        return sorted(exited, key=lambda pair: pair[1] in (1, -signal.SIGABRT))

    def send(self, children: Iterable[Child], number: int) -> None:
        for child in children:
            # A shell wrapper forwards no signal, so signal its group. A Python rank needs its children while it saves.
            is_wrapper = child.command.script is None and number in (signal.SIGTERM, signal.SIGINT)
            if not (is_wrapper and tree.send(-child.pid, number)):
                tree.send(child.pid, number)

    def terminate(self, children: Iterable[Child]) -> None:
        """End processes of a job that cannot go on, including ranks that trap TERM for ``should_stop()``."""
        for child in children:
            if not child.was_terminated:
                child.was_terminated = True
                self.send([child], signal.SIGTERM)
                child.request(REQUEST_EXIT)
                if tree.state_of(child.pid) == tree.STOPPED:
                    tree.send(-child.pid, signal.SIGCONT)

    def kill(self, only: Iterable[Child] | None = None) -> None:
        if only is None:
            self.were_killed = True
            only = self.running
        for child in only:
            tree.send(-child.pid, signal.SIGKILL)
            tree.send(child.pid, signal.SIGKILL)

    def set_suspended(self, are_suspended: bool) -> None:
        self.are_suspended = are_suspended
        self.resumed_at = time.monotonic()
        for pid in self._running:
            tree.send(-pid, signal.SIGSTOP if are_suspended else signal.SIGCONT)

    def clean_up(self, wrapper_grace: float) -> None:
        """End the processes' descendants, read the rest of their output, and remove their files."""
        children = self._by_name.values()
        groups = [child.pid for child in children]

        def are_all_gone() -> bool:
            return self.were_killed or not tree.leftovers(groups)

        if any(child.command.script is None for child in children):
            self._wait_until(are_all_gone, wrapper_grace)  # a wrapper's own children may still be saving
        for pid in tree.leftovers(groups):
            tree.send(pid, signal.SIGTERM)
        self._wait_until(are_all_gone, _LEFTOVER_GRACE)
        for pid in tree.leftovers(groups):
            tree.send(pid, signal.SIGKILL)
        tree.kill_descendants()
        for child in children:
            child.stdout.close()
            child.stderr.close()
            for path in child.files:
                with contextlib.suppress(OSError):
                    os.remove(path)

    def _wait_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not is_done():
            self._loop.run_until(lambda: False, 0.02)
