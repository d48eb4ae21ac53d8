"""The launcher's descendants. Linux can find every one; elsewhere the ranks' process groups have to do."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None) if sys.platform == "linux" else None


def _set(option: int, value: int) -> None:
    if _prctl is not None:
        _prctl(option, *(ctypes.c_ulong(each) for each in (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """Keep a descendant ours when its parent dies, even one that has left its session."""
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(parent: int) -> None:
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)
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


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def leftovers(groups: Iterable[int]) -> list[int]:
    """What is left of a job whose processes led ``groups``, as arguments for ``send``."""
    return descendants() if _prctl is not None else [-group for group in groups if send(-group, 0)]


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_descendants(excluding: Collection[int] = ()) -> None:
    """Repeat, since one may fork meanwhile; give up on a process that is stuck in the kernel."""
    deadline = time.monotonic() + 5
    while (pids := descendants(excluding)) and time.monotonic() < deadline:
        for pid in pids:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)
