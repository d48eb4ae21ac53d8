"""The launcher's descendants. Linux can find every one; elsewhere the ranks' process groups are used instead."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

#: Two results of ``state_of``: stopped by a signal, and stopped by a debugger such as gdb.
STOPPED = "T"
TRACED = "t"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None) if sys.platform == "linux" else None


def _set_process_option(option: int, value: int) -> None:
    if _prctl is not None:
        _prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, even one that has left its session."""
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def descendants(excluding: Collection[int] = ()) -> list[int]:
    """The live processes below this one, apart from ``excluding`` and theirs."""
    if _prctl is None or not _has_children():
        return []
    children = defaultdict(list)
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{entry}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z" and int(entry) not in excluding:
                children[int(parent)].append(int(entry))
    found = list(children[os.getpid()])
    for pid in found:
        found += children[pid]
    return found


def state_of(pid: int) -> str:
    """The kernel's one-letter state of a process, or "" where it is unknown."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2][1:2].decode()
    except OSError:
        return ""


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def leftovers(groups: Iterable[int]) -> list[int]:
    """Return the job's remaining processes, or outside Linux its remaining ``groups``, as ids for ``send``."""
    return descendants() if _prctl is not None else [-group for group in groups if send(-group, 0)]


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_descendants(excluding: Collection[int] = ()) -> None:
    """Repeat until none is left, since one may fork meanwhile. Give up on a process that is stuck in the kernel."""
    deadline = time.monotonic() + 5
    while (pids := descendants(excluding)) and time.monotonic() < deadline:
        for pid in pids:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)
