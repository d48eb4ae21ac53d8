"""MindSpore's scheduler: the program itself, and how rank 0 starts it and the ranks watch it."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping

import distcore

COMMAND = (sys.executable, "-c", f"from {__name__} import main; main()")
_EXIT_WITH_STDIN = "--tied-to-stdin"
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5
# The scheduler's timer would start long before the workers reach setup(), so only the workers have a join timeout.
_NO_LIMIT = str(7 * 24 * 3600)


def variables(given: Mapping[str, str]) -> dict[str, str]:
    """The scheduler's own variables. At the default log level it prints a line every five seconds."""
    return {"MS_ROLE": "MS_SCHED", "MS_TOPO_TIMEOUT": _NO_LIMIT, "GLOG_v": given.get("GLOG_v", "3")}


def main() -> None:
    if _EXIT_WITH_STDIN in sys.argv:
        _exit_when_stdin_closes()
    serve()


def serve() -> None:
    from mindspore import communication

    communication.init()


def _exit_when_stdin_closes() -> None:
    """Have the kernel end this process when stdin closes. A thread could not: ``init()`` holds the GIL."""
    import fcntl
    import select

    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # the workers need it while they save
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit(0)


class SchedulerProcess:
    """A scheduler that ends with this process, however this process ends."""

    def __init__(self, address: str, port: int) -> None:
        import subprocess

        _require_free_port(address, port)
        #: How long this process waits, as it exits, for the workers that still need the scheduler.
        self.exit_timeout = 10.0
        self._owner = os.getpid()
        environ = {name: value for name, value in os.environ.items() if name != "MS_NODE_ID"} | variables(os.environ)
        self.process = subprocess.Popen([*COMMAND, _EXIT_WITH_STDIN], env=environ, stdin=subprocess.PIPE, bufsize=0)
        assert self.process.stdin is not None
        os.register_at_fork(after_in_child=self.process.stdin.close)
        # Exit handlers run last in, first out, so MindSpore's own comes next and still finds its scheduler.
        atexit.register(self._wait_for_workers)

    def _wait_for_workers(self) -> None:
        """A worker whose scheduler has gone fails, even one that has only its own files left to write."""
        if os.getpid() != self._owner or hasattr(sys, "last_value"):
            return
        deadline = time.monotonic() + self.exit_timeout
        while time.monotonic() < deadline and self.process.poll() is None and self._has_other_workers():
            time.sleep(_POLL_SECONDS)

    def _has_other_workers(self) -> bool:
        import psutil  # type: ignore[import-untyped,unused-ignore]  # MindSpore depends on it

        connections = [link for link in psutil.net_connections("tcp") if link.status == psutil.CONN_ESTABLISHED]
        own_addresses = {link.laddr for link in connections if link.pid == self._owner}
        return any(link.pid == self.process.pid and link.raddr not in own_addresses for link in connections)


class SchedulerWatch:
    """Ends this process when the scheduler has gone, which it does when any rank dies.

    MindSpore itself only sends TERM to the process. ``should_stop()`` traps that, and the rank would then stay in its
    next collective for as long as a launcher such as srun lets it.
    """

    def __init__(self, connection: socket.socket) -> None:
        #: False outside a strategy's ``with`` block, where a rank no longer needs the scheduler.
        self.is_enabled = True
        connection.settimeout(None)
        atexit.register(setattr, self, "is_enabled", False)
        threading.Thread(target=self._run, args=(connection,), name="distcore-scheduler-watch", daemon=True).start()

    def _run(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection:
            while connection.recv(1024):
                pass
        time.sleep(_GRACE_SECONDS)  # lets this rank print its own exception, if it has one
        if self.is_enabled:
            os.write(
                2, b"distcore: another rank has failed, and MindSpore's scheduler with it; this rank is stopping\n"
            )
            os._exit(1)


def _require_free_port(address: str, port: int) -> None:
    try:
        socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
    except OSError as error:
        raise distcore.LaunchError(
            f"rank 0 cannot start MindSpore's scheduler at {address}:{port}: {os.strerror(error.errno or 0)}; "
            "give every rank a free port in MS_SCHED_PORT, and rank 0's own address in MASTER_ADDR"
        ) from None


def wait_for(address: str, port: int, timeout: float, child: SchedulerProcess | None) -> socket.socket:
    """Connect once the scheduler listens. MindSpore's own retries are slow, and their failure names no cause."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        code = None if child is None else child.process.poll()
        if code is not None:
            raise distcore.LaunchError(f"MindSpore's scheduler exited with code {code}; its output is above")
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), timeout=min(timeout, 5))
        time.sleep(_POLL_SECONDS)
    raise distcore.LaunchError(
        f"MindSpore's scheduler did not answer at {address}:{port} within {timeout:g} s; "
        "check that rank 0 is running and can be reached there, or raise DISTCORE_JOIN_TIMEOUT"
    )
