"""Watch one attempt at a job: who failed first, who has not joined, and when to insist."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from distcore.errors import LaunchError
from distcore.launch.loop import Loop
from distcore.launch.model import Command, Failure, Settings, signal_name
from distcore.launch.nodes.peers import Peers
from distcore.launch.process import tree
from distcore.launch.process.output import Sink, Stream
from distcore.launch.process.spawn import spawn

#: A failure on another node must end this one within 5 s, whatever the grace.
_REMOTE_GRACE = 3.0
#: How long a rank that announced its failure has to exit with its own code, and how long that notice counts.
_SUSPECT_PATIENCE, _SUSPECT_MEMORY = 3.0, 10.0
_LEFTOVER_GRACE = 0.3


@dataclass
class _Child:
    command: Command
    stdout: Stream
    stderr: Stream
    has_arrived: bool = False
    was_stopped: bool = False


class Supervisor:
    def __init__(self, loop: Loop, sinks: tuple[Sink, Sink], peers: Peers, settings: Settings) -> None:
        self._loop, self._sinks, self._peers, self._settings = loop, sinks, peers, settings
        self._children: dict[int, _Child] = {}
        self._running: dict[int, _Child] = {}
        self._failures: list[Failure] = []
        self._suspect: tuple[str, float] = ("", 0.0)
        self._is_joined = self._is_awaited = self._is_killed = False
        #: The first signal that asked the job to end, and whether USR1 has come.
        self.ended_by: int | None = None
        self.was_warned = False
        #: Whether ``should_stop()`` has turned true.
        self.is_stopping = False
        peers.listen(self._note, self._on_remote_failure)

    def run(self, commands: Sequence[Command]) -> Failure | None:
        is_alone = len(commands) == 1 and not self._peers.links
        try:
            for command in commands:
                self._start(command, is_alone)
        except OSError as error:
            self.kill()
            raise LaunchError(f"cannot start {command.name}: {error}") from None
        self._loop.run_until(lambda: not any(child.command.is_worker for child in self._running.values()))
        if not self._failures:
            self._peers.tell_done()
            self._loop.run_until(lambda: self._peers.all_done or self._failures or self._is_killed)
        # The other roles only serve the workers, so from here on their exit codes mean nothing.
        self._stop(self._running, self._settings.grace)
        self._loop.run_until(lambda: not self._running)
        if self._failures and self._peers.links:
            self._loop.run_until(lambda: not self._is_suspect_pending(), _SUSPECT_PATIENCE)
        self._sweep()
        return next(
            (each for each in self._failures if each.name == self._suspect[0]), next(iter(self._failures), None)
        )

    def _start(self, command: Command, is_alone: bool) -> None:
        prefix = f"[{command.name}] " if self._settings.prefix and not is_alone else ""
        streams = []
        for sink in self._sinks:
            path = self._settings.log_dir and os.path.join(
                self._settings.log_dir, command.name.replace(" ", "-") + ".log"
            )
            log = open(path, "ab", buffering=0) if path else None  # noqa: SIM115
            streams.append(Stream(self._loop, sink, prefix, log, is_alone=is_alone, prompts=command.takes_stdin))
        child = self._starting = _Child(command, streams[0], streams[1])
        pid = spawn(command, child.stdout.child_end, child.stderr.child_end, bool(self._settings.preload))
        for stream in streams:
            os.close(stream.child_end)
        self._children[pid] = self._running[pid] = child

    def abandon(self) -> None:
        """Close every process's streams, in a fork that is about to become a rank."""
        for child in (*self._children.values(), self._starting):
            child.stdout.abandon()
            child.stderr.abandon()

    def reap(self) -> None:
        ended = []
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if pid == 0:
                break
            if pid in self._running:
                ended.append((self._running.pop(pid), os.waitstatus_to_exitcode(status)))
        # Of those that ended together, the ones that a lost peer takes down raise or abort: they come last.
        for child, code in sorted(ended, key=lambda pair: pair[1] in (1, -signal.SIGABRT)):
            child.stdout.drain()
            child.stderr.drain()
            if code and not child.was_stopped:
                how = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
                self._fail(child.command.name, code if code > 0 else 128 - code, how, child.stderr.last_lines())

    def _fail(self, name: str, code: int, reason: str, stderr: str = "") -> None:
        if self.ended_by is not None:
            code, reason = 128 + self.ended_by, f"{reason} after the launcher got {signal_name(self.ended_by)}"
        failure = Failure(name=name, host=socket.gethostname(), code=code, reason=reason, stderr=stderr)
        if not self._failures or name == self._suspect[0]:
            self._peers.tell_failure(failure)
        self._wind_down(failure, self._settings.grace)

    def _on_remote_failure(self, failure: Failure) -> None:
        self._wind_down(failure, min(self._settings.grace, _REMOTE_GRACE))

    def _wind_down(self, failure: Failure, grace: float) -> None:
        if not self._failures and time.monotonic() - self._suspect[1] > _SUSPECT_MEMORY:
            self._suspect = ("", 0.0)
        self._failures.append(failure)
        if self.ended_by is None:  # after a signal, the others keep their grace to save
            self._stop([pid for pid, child in self._running.items() if child.command.name != self._suspect[0]], grace)
            self._loop.after("suspect", _SUSPECT_PATIENCE, lambda: self._stop(self._running, grace))

    def _is_suspect_pending(self) -> bool:
        name = self._suspect[0]
        is_local = any(child.command.name == name for child in self._children.values())
        return bool(name) and not is_local and all(failure.name != name for failure in self._failures)

    def _stop(self, pids: Iterable[int], grace: float) -> None:
        for pid in pids:
            if not self._running[pid].was_stopped:
                self._running[pid].was_stopped = True
                self._send(pid, signal.SIGTERM)
        self._loop.after("kill", grace, self.kill)

    def _send(self, pid: int, number: int) -> None:
        # A Python rank's data-loader workers must live while it saves; a shell wrapper passes nothing on by itself.
        is_wrapper = self._running[pid].command.script is None and number in (signal.SIGTERM, signal.SIGINT)
        if not (is_wrapper and tree.send(-pid, number)):
            tree.send(pid, number)

    def kill(self) -> None:
        self._is_killed = True
        for pid in self._running:
            tree.send(-pid, signal.SIGKILL)
            tree.send(pid, signal.SIGKILL)

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            for pid in self._running:
                tree.send(-pid, signal.SIGSTOP if number == signal.SIGTSTP else number)
            return
        if number == signal.SIGINT and self.ended_by is not None:
            return self.kill()
        if number == signal.SIGUSR1:
            self.was_warned = True
        elif number != signal.SIGUSR2:
            self.ended_by = self.ended_by or number
            self._loop.after("kill", self._settings.grace, self.kill)
        for pid, child in self._running.items():
            if child.command.is_worker or number == signal.SIGUSR2:  # servers stay while the workers save
                self._send(pid, signal.SIGTERM if number == signal.SIGHUP else number)

    def on_event(self, event: str, name: str) -> None:
        """What one of this node's processes says from ``Strategy``."""
        for child in self._running.values():
            child.has_arrived |= child.command.name == name
        if self._note(event, name):
            self._peers.tell(event, name)

    def _note(self, event: str, name: str) -> bool:
        """Whether it is news."""
        if event == "failing" and not self._failures and time.monotonic() - self._suspect[1] > _SUSPECT_MEMORY:
            self._suspect = (name, time.monotonic())
        elif event == "joining" and name.startswith("rank ") and not (self._is_awaited or self._is_joined):
            self._is_awaited = True
            self._loop.after("join", self._settings.join_timeout, self._name_the_absent)
        elif event == "joined" and name.startswith("rank ") and not self._is_joined:
            self._is_joined = True
            self._loop.cancel("join")
        elif event == "stopping" and not self.is_stopping:
            self.is_stopping = True
        else:
            return False
        return True

    def _name_the_absent(self) -> None:
        absent = [child for child in self._children.values() if child.command.is_worker and not child.has_arrived]
        if absent and not self._failures:
            names = ", ".join(child.command.name for child in absent[:20])
            seconds = self._settings.join_timeout
            reason = f"did not join within {seconds:g} s, while the other ranks waited in setup() (see --join-timeout)"
            self._fail(names, 1, reason, absent[0].stderr.last_lines())

    def _sweep(self) -> None:
        """End what the processes left behind, then take the last of their output."""

        def is_clear() -> bool:
            return self._is_killed or not tree.leftovers(self._children)

        if self.ended_by is not None and any(child.command.script is None for child in self._children.values()):
            self._await(is_clear, self._settings.grace)  # a wrapper's own children may still be saving
        for pid in tree.leftovers(self._children):
            tree.send(pid, signal.SIGTERM)
        self._await(is_clear, _LEFTOVER_GRACE)
        for pid in tree.leftovers(self._children):
            tree.send(pid, signal.SIGKILL)
        tree.kill_descendants()
        self._loop.cancel("kill", "suspect", "join")
        for child in self._children.values():
            child.stdout.close()
            child.stderr.close()

    def _await(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and time.monotonic() < deadline:
            self._loop.run_until(lambda: False, 0.02)
