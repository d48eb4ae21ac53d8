"""The launcher is two processes, so that killing either one still ends the job.

The front is the one that the user started. It passes signals down a pipe and waits. The keeper, its fork in a
session of its own, starts and watches the ranks; when the pipe closes, the front has died and it kills them.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from distcore.errors import DistcoreError, LaunchError
from distcore.launch.loop import Loop
from distcore.launch.model import Command, Failure, Settings, signal_name
from distcore.launch.nodes.link import Link
from distcore.launch.nodes.peers import Peers
from distcore.launch.process import tree
from distcore.launch.process.output import open_sinks
from distcore.launch.process.spawn import RELAYED, BecomeRank, preload, run_preloaded
from distcore.launch.process.supervisor import Supervisor

#: Gives the processes for an attempt, counted from 0.
Commands = Callable[[int], Sequence[Command]]
EVENTS_FILE = "events"


def launch(commands: Commands, settings: Settings, directory: str, links: Sequence[Link]) -> int:
    """Run the job to its end, and remove ``directory``, its private folder."""
    signals, to_keeper = os.pipe()
    os.set_blocking(to_keeper, False)
    strangers = tree.descendants()  # a shell that exec'd us may have left children of its own
    tree.adopt_orphans()
    sys.stdout.flush()
    relayed = [number for number in RELAYED if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    previous = {number: signal.signal(number, _ignore) for number in relayed}
    previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, _ignore)
    if (keeper := os.fork()) == 0:
        os.close(to_keeper)
        _keep(commands, settings, directory, links, signals)
    os.close(signals)
    for link in links:
        link.socket.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTSTP, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    signal.set_wakeup_fd(to_keeper, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)
    code = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    signal.set_wakeup_fd(-1)
    os.close(to_keeper)
    if code < 0:
        tree.kill_descendants(excluding=strangers)
        remove(directory)
        print(f"distcore: the launcher's second process was killed by {signal_name(-code)}", file=sys.stderr)
    for number, handler in previous.items():
        signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _ignore(number: int, frame: object) -> None:
    """A handler must exist for a signal to reach the wakeup pipe."""


def remove(directory: str) -> None:
    with contextlib.suppress(OSError):
        for name in os.listdir(directory):
            os.remove(os.path.join(directory, name))
        os.rmdir(directory)


def _keep(commands: Commands, settings: Settings, directory: str, links: Sequence[Link], signals: int) -> NoReturn:
    code, script = 1, None
    try:
        os.setsid()
        tree.adopt_orphans()
        keeper = _Keeper(settings, directory, links, signals)
        code = keeper.run(commands)
    except BecomeRank as become:
        keeper.abandon()
        script = become.script
    except BaseException:
        sys.excepthook(*sys.exc_info())
    if script is not None:
        run_preloaded(script, settings)
    tree.kill_descendants()
    remove(directory)
    os._exit(code)


class _Keeper:
    def __init__(self, settings: Settings, directory: str, links: Sequence[Link], signals: int) -> None:
        self._settings, self._directory, self._signals = settings, directory, signals
        self._loop = Loop()
        self._sinks = open_sinks(self._loop)
        self._peers = Peers(self._loop, links)
        self._supervisor: Supervisor | None = None
        self._is_orphan = self._is_impatient = False
        self._unread = b""
        os.mkfifo(os.path.join(directory, EVENTS_FILE), 0o600)
        self._events = os.open(os.path.join(directory, EVENTS_FILE), os.O_RDWR | os.O_NONBLOCK)
        # Signals count only when the front passes them on: a scheduler that signals every process would double them.
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED)
        self._loop.watch(self._events, self._read_events)
        self._loop.watch(self._signals, self._read_signals)
        self._loop.watch(self._wakeups, self._reap)

    def run(self, commands: Commands) -> int:
        try:
            code = self._attempts(commands)
        except DistcoreError as error:
            self._peers.tell_failure(
                Failure(name="the launcher", host=socket.gethostname(), code=1, reason=f"failed: {error}")
            )
            self._say(f"error: {error}")
            code = 1
        self._supervisor = None
        self._loop.run_until(lambda: self._is_impatient or not any(sink.backlog for sink in self._sinks))
        return code

    def _attempts(self, commands: Commands) -> int:
        settings, attempt = self._settings, 0
        while True:
            processes = commands(attempt)
            if attempt == 0:
                _allow_open_files(len(processes) * 4 + len(self._peers.links) + 64)
                if settings.preload:
                    with self._interruptible():
                        preload(processes, settings)
            supervisor = self._supervisor = Supervisor(self._loop, self._sinks, self._peers, settings)
            failure = supervisor.run(processes)
            if failure is None:
                if not self._peers.all_done:
                    return 128 + (supervisor.ended_by or signal.SIGKILL)
                return settings.stopped_code if supervisor.is_stopping else 0
            self._say(str(failure))
            attempt += 1
            if attempt > settings.max_restarts or supervisor.ended_by or supervisor.was_warned or self._is_orphan:
                return failure.code
            self._say(f"restart {attempt} of {settings.max_restarts}")
            self._peers = Peers(self._loop, [])

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """An import runs no event loop and may hang, so a timer looks whether the job is still wanted."""

        def look(*_: object) -> None:
            if select.select([self._signals], [], [], 0)[0]:
                numbers = os.read(self._signals, 64) or bytes([signal.SIGKILL])
                if ending := set(numbers) - {signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT}:
                    tree.kill_descendants()
                    remove(self._directory)
                    os._exit(128 + min(ending))

        signal.signal(signal.SIGALRM, look)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def _say(self, message: str) -> None:
        self._sinks[1].write(self, f"distcore: {message}\n".encode(errors="replace"))

    def _reap(self) -> None:
        os.read(self._wakeups, 4096)
        self._read_events()  # a rank's last words must be known before its exit is judged
        if self._supervisor:
            self._supervisor.reap()

    def _read_signals(self) -> None:
        numbers = os.read(self._signals, 64)
        if not numbers:
            self._loop.unwatch(self._signals)
            self._is_orphan = self._is_impatient = True
            self._peers.hang_up()
        if self._supervisor is None:
            self._is_impatient |= bool({signal.SIGINT, signal.SIGTERM} & set(numbers))
        elif self._is_orphan:
            self._supervisor.kill()
        else:
            for number in numbers:
                self._supervisor.on_signal(number)
            if self._supervisor.ended_by:  # a reader that has stalled must not keep a cancelled job alive
                self._loop.after("impatience", self._settings.grace + 2, lambda: setattr(self, "_is_impatient", True))

    def _read_events(self) -> None:
        with contextlib.suppress(BlockingIOError):
            *lines, self._unread = (self._unread + os.read(self._events, 1 << 16)).split(b"\n")
            for line in lines:
                event, _, name = line.decode(errors="replace").partition(" ")
                if self._supervisor:
                    self._supervisor.on_event(event, name)

    def abandon(self) -> None:
        """Close all that is the launcher's, in a fork that is about to become a rank."""
        assert self._supervisor is not None
        self._supervisor.abandon()
        self._loop.close()
        for link in self._peers.links:
            link.socket.close()
        for fd in (self._events, self._signals, self._wakeups, self._waker):
            os.close(fd)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
        except (OSError, ValueError):
            raise LaunchError(f"this job needs {count} open files, and the limit is {hard}; raise ulimit -n") from None
