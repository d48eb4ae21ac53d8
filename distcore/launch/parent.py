"""The launcher is two processes, so that killing either one still ends the job.

The parent is the process that the user started. It passes signals down a pipe, sends heartbeats to the other nodes,
and waits. The runner, its fork in a new session, starts and watches the ranks. When the pipe closes, the runner knows
that the parent has died, and kills them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from typing import NoReturn

from distcore.launch.connection import HEARTBEAT_INTERVAL
from distcore.launch.early_stop import EarlyStop
from distcore.launch.model import NodeJob, signal_name
from distcore.launch.process import tree
from distcore.launch.process.spawn import RELAYED_SIGNALS, BecomeRank, run_preloaded
from distcore.launch.runner import Runner


def launch(job: NodeJob, early_stop: EarlyStop) -> int:
    """Run the job to its end, remove its private folder, and return the exit code."""
    signal_reader, signal_writer = os.pipe()
    os.set_blocking(signal_writer, False)
    unrelated = tree.descendants()  # a shell that exec'd this program may have left children of its own
    tree.adopt_orphans()
    sys.stdout.flush()
    relayed = [
        number for number in RELAYED_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED_SIGNALS)
    previous = {number: signal.signal(number, _do_nothing) for number in relayed}
    previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, _do_nothing)
    runner = os.fork()
    if runner == 0:
        os.close(signal_writer)
        _become_runner(job, signal_reader, early_stop)
    os.close(signal_reader)
    if job.connections:
        threading.Thread(target=_send_heartbeats, args=(job, runner), daemon=True).start()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTSTP, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, RELAYED_SIGNALS)
    code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
    signal.set_wakeup_fd(-1)
    os.close(signal_writer)
    if code < 0:
        tree.kill_descendants(excluding=unrelated)
        shutil.rmtree(job.directory, ignore_errors=True)
        print(f"distcore: the launcher's second process was killed by {signal_name(-code)}", file=sys.stderr)
    for number, handler in previous.items():
        signal.signal(number, handler)
    if code >= 0:
        return code
    return job.settings.node_lost_code or 128 - code


def _do_nothing(number: int, frame: object) -> None:
    """A signal reaches the wakeup pipe only if it has a handler."""


def _send_heartbeats(job: NodeJob, runner: int) -> None:
    """The parent sends them, not the runner: ``--preload`` or a slow disk may keep that busy for minutes."""
    while True:
        time.sleep(HEARTBEAT_INTERVAL)
        if tree.state_of(runner) != tree.STOPPED:
            for connection in job.connections:
                connection.send_heartbeat()


def _become_runner(job: NodeJob, signal_reader: int, early_stop: EarlyStop) -> NoReturn:
    code = 1
    script = None
    try:
        os.setsid()
        tree.adopt_orphans()
        runner = Runner(job, signal_reader, early_stop.signals)
        code = runner.run()
    except BecomeRank as become:
        runner.close_in_fork()
        script = become.script
    except BaseException:
        with contextlib.suppress(OSError):
            sys.excepthook(*sys.exc_info())
    if script is not None:
        run_preloaded(script, job.settings)
    tree.kill_descendants()
    shutil.rmtree(job.directory, ignore_errors=True)
    os._exit(code)
