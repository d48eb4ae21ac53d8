"""The launcher's second process, which runs one attempt at the job after another."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Iterator, Sequence

from distcore.errors import DistcoreError
from distcore.launch.health.history import History
from distcore.launch.loop import Loop
from distcore.launch.model import Failure, NodeJob
from distcore.launch.nodes.peers import Peers
from distcore.launch.nodes.restart import Restarts
from distcore.launch.process import tree
from distcore.launch.process.sinks import Output
from distcore.launch.process.spawn import RELAYED_SIGNALS, allow_open_files, preload
from distcore.launch.supervisor import Supervisor
from distcore.supervision.progress import EVENTS_FILE, STOP_FILE, STOP_SIGNALS

#: Each process needs two streams and a log file. One more leaves room for files that are opened briefly.
_FILES_PER_PROCESS = 4
_SECONDS_TO_DRAIN = 2.0


class Runner:
    """Runs the attempts, and passes signals and the ranks' events to the present one."""

    def __init__(self, job: NodeJob, signal_reader: int, early_signals: Sequence[int]) -> None:
        self._job = job
        self._settings = job.settings
        self._signal_reader = signal_reader
        #: The signals that came before there was a rank to send them to.
        self._early_signals = list(early_signals)
        self._loop = Loop()
        self._output = Output(self._loop, job.settings.log_dir)
        self._peers = Peers(self._loop, job.connections)
        self._history = History()
        self._restarts = Restarts(self._loop, self._peers, job)
        self._supervisor: Supervisor | None = None
        self._parent_has_died = False
        self._skip_output_drain = False
        self._partial_event = b""
        self._signalled_at: float | None = None
        os.mkfifo(os.path.join(job.directory, EVENTS_FILE), 0o600)
        self._events = os.open(os.path.join(job.directory, EVENTS_FILE), os.O_RDWR | os.O_NONBLOCK)
        # Only signals that the parent passes on count. Otherwise one that is sent to every process would count twice.
        self._wakeup_reader, self._wakeup_writer = os.pipe()
        os.set_blocking(self._wakeup_writer, False)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
        self._loop.watch(self._events, self._read_events)
        self._loop.watch(self._signal_reader, self._read_signals)
        self._loop.watch(self._wakeup_reader, self._reap)

    def run(self) -> int:
        try:
            code = self._run_attempts()
        except DistcoreError as error:
            self._peers.send_failure(
                Failure(name="the launcher", host=socket.gethostname(), code=1, reason=f"failed: {error}")
            )
            self._output.say(f"error: {error}")
            code = 1
        self._supervisor = None
        self._peers.leave()
        report = self._history.time_report()
        if report and self._peers.is_main:
            self._output.say(report)
        self._output.finish()
        self._loop.run_until(lambda: self._skip_output_drain or self._output.is_drained, self._drain_timeout())
        return code

    def _drain_timeout(self) -> float | None:
        """A reader that has stalled must not keep a cancelled job alive."""
        if self._signalled_at is None:
            return None
        grace_left = self._signalled_at + self._settings.grace.usual - time.monotonic()
        return max(grace_left, 0) + _SECONDS_TO_DRAIN

    def _run_attempts(self) -> int:
        settings = self._settings
        attempt = self._job.first_attempt
        while True:
            commands = self._job.commands(attempt)
            if attempt.number == 0:
                allow_open_files(len(commands) * _FILES_PER_PROCESS + len(self._job.connections))
                if settings.preload:
                    with self._interruptible():
                        preload(commands, settings)
            if self._early_signals:
                self._create_stop_file()
            supervisor = Supervisor(self._loop, self._output, self._peers, self._job)
            self._supervisor = supervisor
            outcome = supervisor.run(commands, self._early_signals)
            self._history.add(outcome)
            if outcome.failure is None:
                if not self._peers.all_done:
                    return 128 + (supervisor.ending_signal or signal.SIGKILL)
                return settings.stopped_code if supervisor.is_stopping else 0
            self._output.say(supervisor.summary_of(outcome.failure))
            code = outcome.failure.code
            if outcome.failure.is_lost_node and settings.node_lost_code:
                code = settings.node_lost_code
            if attempt.number >= settings.max_restarts or self._was_told_to_stop():
                return code
            decision = self._restarts.decide(
                attempt, outcome.step, self._history.reason_to_give_up, self._was_told_to_stop
            )
            if isinstance(decision, str):
                self._output.say(f"not restarting: {decision}")
                return code
            attempt = decision
            self._output.say(f"restart {attempt.number} of {settings.max_restarts}")

    def _was_told_to_stop(self) -> bool:
        return self._parent_has_died or (self._supervisor is not None and self._supervisor.was_told_to_stop)

    def _create_stop_file(self) -> None:
        """A rank that is still starting cannot trap a signal, and looks for this file at its first poll."""
        with contextlib.suppress(OSError), open(os.path.join(self._job.directory, STOP_FILE), "wb"):
            pass

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """An import runs no event loop and may hang, so a timer checks for signals meanwhile."""
        signals = select.poll()
        signals.register(self._signal_reader, select.POLLIN)

        def check(*_: object) -> None:
            if signals.poll(0):
                numbers = set(os.read(self._signal_reader, 64) or [signal.SIGKILL])
                self._early_signals += numbers & {signal.SIGUSR1}
                fatal = numbers - {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT}
                if fatal:
                    tree.kill_descendants()
                    shutil.rmtree(self._job.directory, ignore_errors=True)
                    os._exit(128 + min(fatal))

        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def _reap(self) -> None:
        os.read(self._wakeup_reader, 4096)
        self._read_events()  # a rank's last events decide how its exit is reported
        if self._supervisor:
            self._supervisor.reap()

    def _read_signals(self) -> None:
        numbers = os.read(self._signal_reader, 64)
        if not numbers:
            self._loop.unwatch(self._signal_reader)
            self._parent_has_died = True
            self._skip_output_drain = True
            self._peers.disconnect()
        if self._supervisor is None:
            self._skip_output_drain |= bool({signal.SIGINT, signal.SIGTERM} & set(numbers))
        elif self._parent_has_died:
            self._supervisor.kill()
        else:
            for number in numbers:
                if number in STOP_SIGNALS:
                    self._create_stop_file()
                self._supervisor.on_signal(number)
            if self._supervisor.ending_signal and self._signalled_at is None:
                self._signalled_at = time.monotonic()

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, self._partial_event = (self._partial_event + os.read(self._events, 1 << 16)).split(b"\n")
            for line in lines:
                try:
                    event, name, sent_at, detail = line.decode(errors="replace").split("\t")
                    timestamp = float(sent_at)
                except ValueError:  # the script may use another version of distcore
                    continue
                if self._supervisor:
                    self._supervisor.on_event(event, name, timestamp, detail)

    def close_in_fork(self) -> None:
        """Close all of the launcher's files, in a fork that is about to become a rank."""
        assert self._supervisor is not None
        self._supervisor.close_in_fork()
        self._output.close_logs()
        self._loop.close()
        for connection in self._job.connections:
            connection.socket.close()
        for fd in (self._events, self._signal_reader, self._wakeup_reader, self._wakeup_writer):
            os.close(fd)
