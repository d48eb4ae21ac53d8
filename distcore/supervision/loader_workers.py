"""Keep a data loader's worker processes alive when a scheduler sends TERM or USR1 to every process of the job.

A loader raises when one of its workers dies, and the rank would then never reach its save. The frameworks' workers
install their own fatal handler for TERM, and a script builds its loaders itself, so no argument or handler of ours
applies to them all. Instead, ``multiprocessing`` is patched to start them with the signals blocked, which both fork and
exec preserve. TERM from the worker's own parent still ends it, since that is how a loader stops a stuck worker.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from distcore.errors import LaunchError
from distcore.supervision.progress import STOP_SIGNALS

#: The name of the function that a loader's worker runs contains one of these, in every framework that we know.
_WORKER_FUNCTION_NAMES = ("worker_loop", "data_worker")


@functools.cache
def protect_loader_workers() -> None:
    """Patch ``multiprocessing``, once for the life of the process."""
    if not hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal
        return
    _require_known_multiprocessing()
    start = BaseProcess.start

    @functools.wraps(start)
    def start_protected(process: BaseProcess) -> None:
        # A subclass of BaseProcess itself, as in loky, may name no method.
        method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
        target = vars(process).get("_target")
        name = getattr(getattr(target, "func", target), "__qualname__", "")
        if target and any(part in name for part in _WORKER_FUNCTION_NAMES):
            vars(process)["_target"] = functools.partial(_run_worker, os.getpid(), target)
        elif method == "forkserver":  # a worker may have started the server, whose children all inherit its mask
            vars(process)["run"] = functools.partial(_run_unblocked, process)
            return start(process)
        else:
            return start(process)
        if method != "fork":
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()  # starting it unblocks TERM in this thread
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    BaseProcess.start = start_protected  # type: ignore[method-assign,assignment]


def _require_known_multiprocessing() -> None:
    """The patch would otherwise do nothing, and a preemption would kill the loader before the save."""
    probe = multiprocessing.Process(target=print)
    if vars(probe).get("_target") is not print or not hasattr(probe, "_start_method"):
        raise LaunchError(
            "this Python's multiprocessing.Process has no _target or no _start_method, which distcore needs to keep "
            "a data loader's workers alive when the job is told to stop; upgrade distcore, or use an older Python"
        )


def _run_worker(parent: int, target: Callable[..., object], /, *arguments: object, **keywords: object) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_on_parents_request, args=(parent,), name="distcore-signals", daemon=True).start()
    target(*arguments, **keywords)


def _exit_on_parents_request(parent: int) -> None:
    """Exit on the parent's own TERM, or once the parent has gone."""
    while True:
        received = signal.sigtimedwait(STOP_SIGNALS, 1)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            os._exit(0)
        try:
            os.kill(parent, 0)
        except OSError:
            os._exit(1)


def _run_unblocked(process: BaseProcess) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    type(process).run(process)
