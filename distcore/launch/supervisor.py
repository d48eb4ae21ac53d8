"""Supervise one attempt at a job: react to exits, signals and other nodes, and work out which failure came first."""

from __future__ import annotations

import contextlib
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from distcore.launch.connection import Connection, Message
from distcore.launch.failures import FailureLog
from distcore.launch.health.history import Outcome
from distcore.launch.loop import Loop
from distcore.launch.model import HANG_EXIT_CODE, Command, Failure, NodeJob, signal_name
from distcore.launch.nodes.peers import Peers
from distcore.launch.process.children import Child, Children
from distcore.launch.process.output import without_frames
from distcore.launch.process.sinks import Output
from distcore.supervision.progress import read_record

if TYPE_CHECKING:
    from distcore.launch.health.watchdog import Watchdog

#: A failure on another node must end this node's processes within 5 s, whatever ``--grace`` is.
_REMOTE_GRACE = 3.0
#: How long a rank that has announced its failure may take to exit by itself, once another rank has failed.
_ANNOUNCED_EXIT_TIMEOUT = 3.0
_SAVE_POLL_INTERVAL = 0.5
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)


class Supervisor:
    """One attempt at the job, on this node."""

    def __init__(self, loop: Loop, output: Output, peers: Peers, job: NodeJob) -> None:
        self._loop = loop
        self._output = output
        self._peers = peers
        self._settings = job.settings
        self._grace = job.settings.grace.usual
        self._children = Children(loop, output, job.settings, job.directory)
        self._num_nodes = len(job.first_attempt.spare_ports)
        self._failures = FailureLog()
        self._watchdog: Watchdog | None = None
        self._started_at = time.monotonic()
        self._joined_at = 0.0
        self._failed_at = 0.0
        self._signalled_at = 0.0
        self._is_waiting_for_save = False
        self._is_waiting_for_ranks = False
        self._has_ended = False
        self._seconds_in_activities: defaultdict[str, float] = defaultdict(float)
        #: The first signal that asked the job to end. USR1 is only a warning, so it does not count.
        self.ending_signal: int | None = None
        self.was_told_to_stop = False
        #: Whether ``should_stop()`` has turned true on any node.
        self.is_stopping = False

    def run(self, commands: Sequence[Command], early_signals: Iterable[int]) -> Outcome:
        settings = self._settings
        children = self._children
        children.start(commands, is_only_process=len(commands) == 1 and not self._peers.connections)
        for number in early_signals:
            self._note_stop_signal(number)
        self._peers.start_attempt(self._on_remote_failure, self._on_message)
        if settings.hang_timeout:
            self._start_watchdog()
        self._loop.run_until(lambda: not any(child.command.is_worker for child in children.running))
        if not self._failures:
            self._peers.report_done()
            self._loop.run_until(lambda: self._peers.all_done or self._failures or children.were_killed)
        if self._watchdog and self._peers.is_main and self._peers.all_done:
            self._watchdog.warn_if_nothing_was_watched()
        self._stop_watchdog()
        # The other roles only serve the workers, so from here on their exit codes mean nothing.
        self._terminate(children.running, self._grace)
        self._loop.run_until(lambda: not children.running)
        if self._failures and self._peers.connections:
            self._loop.run_until(lambda: not self._awaits_remote_failure(), _ANNOUNCED_EXIT_TIMEOUT + 1.5)
        outcome = self._outcome()
        children.clean_up(self._grace_after(self.ending_signal) if self.ending_signal else 0)
        self._has_ended = True
        self._loop.cancel("kill", "grace", "join", *(("exit", command.name) for command in commands))
        return outcome

    def summary_of(self, failure: Failure) -> str:
        """Describe the failure, without repeating a traceback that the reader of this launcher's output has had."""
        child = self._children.named(failure.name)
        was_shown = child is not None and 2 not in child.command.hidden_streams
        if child is None and self._settings.shares_log:  # its own launcher says the rest
            return str(failure._replace(stderr="", exception=""))
        if failure.exception or not was_shown:
            return str(failure)
        if self._settings.shares_log:
            return str(failure._replace(stderr="")) + ("; its stderr is above" if failure.stderr else "")
        return str(failure._replace(stderr=without_frames(failure.stderr)))

    def _outcome(self) -> Outcome:
        records = [read_record(child.files.progress) for child in self._children.workers]
        reports = [record[0] for record in records if record]
        return Outcome(
            failure=self._failures.cause(),
            started_at=self._started_at,
            joined_at=self._joined_at,
            ended_at=self._failed_at or time.monotonic(),
            progress=max(reports, key=lambda report: report.step, default=None),
            seconds_in_activities=self._seconds_in_activities,
            seconds_stalled=self._watchdog.seconds_stalled if self._watchdog else 0,
            was_saving=any(child.is_saving() for child in self._children.workers),
        )

    def close_in_fork(self) -> None:
        self._children.close_in_fork()

    def kill(self) -> None:
        self._children.kill()

    def reap(self) -> None:
        for child, code in self._children.reap():
            if code and not child.was_terminated:
                self._fail(_failure_from_exit(child, code))
            elif child.reason_to_fail and not child.was_terminated:
                self._fail(Failure(name=child.name, host=socket.gethostname(), code=1, reason=child.reason_to_fail))

    def _fail(self, failure: Failure) -> None:
        if self.ending_signal is not None:
            reason = f"{failure.reason} after the launcher got {signal_name(self.ending_signal)}"
            failure = failure._replace(code=128 + self.ending_signal, reason=reason)
        self._end_attempt(failure, self._grace)

    def _on_remote_failure(self, failure: Failure, source: Connection) -> None:
        if not self._has_ended:
            self._end_attempt(failure, min(self._grace, _REMOTE_GRACE), source)

    def _end_attempt(self, failure: Failure, grace: float, source: Connection | None = None) -> None:
        if not self._failures or failure.name == self._failures.announced:
            self._peers.send_failure(failure, except_to=source)
        self._failures.add(failure)
        self._failed_at = self._failed_at or time.monotonic()
        self._stop_watchdog()
        if self.ending_signal is not None:  # the other ranks keep their grace, in which to save
            return
        announced = self._children.named(self._failures.announced)
        if announced:
            seconds = min(grace, _ANNOUNCED_EXIT_TIMEOUT)
            self._loop.after(("exit", announced.name), seconds, lambda: self._give_up_on(announced))
        running = self._children.running
        self._terminate([child for child in running if child.name != self._failures.announced], grace)
        if failure.code == HANG_EXIT_CODE and failure.is_root_cause:
            self._children.kill([child for child in running if child.is_unresponsive])

    def _awaits_remote_failure(self) -> bool:
        """Whether a rank on another node has announced a failure whose details have yet to arrive."""
        name = self._failures.announced
        return bool(name) and self._children.named(name) is None and not self._failures.has(name)

    def _terminate(self, children: Iterable[Child], grace: float) -> None:
        self._children.terminate(children)
        self._loop.after("kill", grace, self.kill)

    def on_signal(self, number: int) -> None:
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._children.set_suspended(number == signal.SIGTSTP)
        elif number == signal.SIGINT and self.ending_signal is not None:
            self.kill()
        elif number == signal.SIGUSR2:
            self._children.send(self._children.running, number)
        else:
            self._note_stop_signal(number)
            workers = [child for child in self._children.running if child.command.is_worker]  # servers keep running
            self._children.send(workers, signal.SIGTERM if number == signal.SIGHUP else number)

    def _note_stop_signal(self, number: int) -> None:
        self.was_told_to_stop = True
        if number != signal.SIGUSR1 and self.ending_signal is None:
            self.ending_signal = number
            self._signalled_at = time.monotonic()
            self._stop_watchdog()
            self._loop.after("grace", self._grace_after(number), self._kill_unless_saving)

    def _grace_after(self, number: int) -> float:
        return self._grace if number == signal.SIGINT else self._settings.grace.after_term

    def _kill_unless_saving(self) -> None:
        """A script that has agreed to stop is taken to be saving, even if it does so by its own means."""
        limit = self._settings.grace.while_saving
        workers = [child for child in self._children.running if child.command.is_worker]
        is_saving = self.is_stopping or any(child.is_saving() for child in workers)
        if not is_saving or time.monotonic() - self._signalled_at >= limit:
            self.kill()
            return
        if not self._is_waiting_for_save:
            self._is_waiting_for_save = True
            self._output.say(f"waiting for the job's save, for up to {limit:g} s in all (see --grace)")
        self._loop.after("grace", _SAVE_POLL_INTERVAL, self._kill_unless_saving)

    def on_event(self, event: str, name: str, sent_at: float, detail: str) -> None:
        """Handle what one of this node's processes has sent with ``distcore.supervision.rank.notify``."""
        child = self._children.named(name)
        if child is None or self._has_ended:
            return
        child.has_reached_setup |= event != "reporting"
        if event == "reporting" and child.command.is_worker:
            self._start_watchdog()
        elif event == "spent" and child in self._children.workers[:1]:
            seconds, _, activity = detail.partition(" ")
            with contextlib.suppress(ValueError):
                self._seconds_in_activities[activity] += float(seconds)
        elif event == "invalid":
            child.reason_to_fail = detail
        elif event == "cannot exit":
            code = int(detail) % 256 if detail.isdecimal() else 1
            self._give_up_on(child, code or 1, "failed, and a thread that is not a daemon kept it from exiting")
        elif event == "exiting":
            timeout = max(self._grace, _ANNOUNCED_EXIT_TIMEOUT)
            reason = f"failed, and had not exited {timeout:g} s later (see --grace)"
            self._loop.after(("exit", name), timeout, lambda: self._give_up_on(child, 1, reason))
        if self._update_job_state(event, name, sent_at):
            self._peers.send({"event": event, "name": name, "sent_at": sent_at})

    def _give_up_on(self, child: Child, code: int = 1, reason: str = "failed") -> None:
        """Report and end a process that has raised an exception and has not exited."""
        if child in self._children.running and not child.was_terminated:
            child.stderr.drain()
            self._fail(_failure_of(child, code, reason)._replace(exception=child.last_exception()))
            self._terminate([child], self._grace)

    def _on_message(self, message: Message, source: Connection) -> None:
        if self._has_ended:
            return
        if "name" not in message:
            watchdog = self._start_watchdog()
            if watchdog:
                watchdog.on_message(message, source)
        elif self._update_job_state(message["event"], str(message["name"]), float(message["sent_at"])):
            self._peers.send(message, except_to=source)

    def _update_job_state(self, event: str, name: str, sent_at: float) -> bool:
        """Return whether the event changed anything. Only then do the other nodes need to hear of it."""
        is_worker = name.startswith("rank ")
        if event in ("failing", "exiting"):
            return self._failures.announce(name, sent_at, is_final=event == "exiting")
        if event == "recovered":
            return self._failures.withdraw(name)
        if event == "joining" and is_worker and not (self._is_waiting_for_ranks or self._joined_at):
            self._is_waiting_for_ranks = True
            self._loop.after("join", self._settings.join_timeout, self._fail_absent_ranks)
        elif event == "joined" and is_worker and not self._joined_at:
            self._joined_at = time.monotonic()
            self._loop.cancel("join")
        elif event == "stopping" and not self.is_stopping:
            self.is_stopping = True
        else:
            return False
        return True

    def _fail_absent_ranks(self) -> None:
        absent = [child for child in self._children.workers if not child.has_reached_setup]
        if absent and not self._failures:
            seconds = self._settings.join_timeout
            reason = f"did not join within {seconds:g} s, while the other ranks waited in setup() (see --join-timeout)"
            self._fail(_failure_of(absent[0], 1, reason)._replace(name=", ".join(child.name for child in absent[:20])))

    def _start_watchdog(self) -> Watchdog | None:
        """The watchdog wakes twice a second, so it is not started for a job whose ranks report nothing."""
        if self._watchdog is None and not (self._failures or self.ending_signal or self._peers.all_done):
            from distcore.launch.health.watchdog import Watchdog

            parts = (self._loop, self._peers, self._children, self._settings)
            self._watchdog = Watchdog(*parts, num_nodes=self._num_nodes, say=self._output.say, fail=self._fail)
        return self._watchdog

    def _stop_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.stop()


def _failure_from_exit(child: Child, code: int) -> Failure:
    """``code`` is the process's exit code, or minus the signal that killed it."""
    reason = f"exited with code {code}" if code > 0 else f"was killed by {signal_name(-code)}"
    failure = _failure_of(child, code if code > 0 else 128 - code, reason)
    # A rank that dies inside `finally:` has not printed its exception, and a crash report at exit buries it.
    exception = child.last_exception() if -code in _CRASH_SIGNALS or child.is_handling_exception() else ""
    if exception and -code == signal.SIGABRT:
        failure = failure._replace(code=1, reason="failed")
    # A rank that loses a peer aborts, or raises and may then crash. Any other crash or kill is a cause in itself.
    is_root_cause = -code == signal.SIGKILL or (-code in (signal.SIGSEGV, signal.SIGBUS) and not exception)
    return failure._replace(exception=exception, is_root_cause=is_root_cause)


def _failure_of(child: Child, code: int, reason: str) -> Failure:
    stderr = child.stderr.last_lines()
    return Failure(name=child.name, host=socket.gethostname(), code=code, reason=reason, stderr=stderr)
