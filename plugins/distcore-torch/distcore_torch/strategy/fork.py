"""Make torch safe for ``distcore run --preload`` to fork. Only a process that has imported torch imports this."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import distcore


def obstacles() -> Iterator[distcore.Finding]:
    """The reasons why this process cannot be forked safely."""
    for kind in ("cuda", "xpu", "npu", "mtia"):
        # Asking whether a device is available could itself create the context.
        if getattr(getattr(torch, kind, None), "is_initialized", bool)():
            message = f"a preloaded module has initialised {kind}, whose context does not survive a fork"
            hint = "move that work out of the module's import, or drop --preload"
            yield distcore.Finding.error("gpu-context-before-fork", "", message, hint)
    threads = torch.get_num_threads()
    if threads > 1:
        message = f"torch has {threads} threads after the imports, and a rank would wait for ever on that thread pool"
        hint = "call torch.set_num_threads in the script rather than at import, or drop --preload"
        yield distcore.Finding.error("threads-before-fork", "", message, hint)


def reset_after_fork() -> None:
    """Give a forked rank the seed, threads and debug level that a fresh ``import torch`` would have."""
    if torch.initial_seed() >= 2**32:  # torch draws 64 bits; a smaller seed was chosen by a preloaded module
        torch.seed()
    torch.set_num_threads(_default_thread_count())
    if torch.distributed.is_available():
        torch.distributed.set_debug_level_from_env()
    if "triton" in sys.modules:
        # The launcher hides what it has preloaded from the garbage collector. Triton would list it all as leaked at
        # the exit, after the script's own error.
        atexit.register(gc.unfreeze)


def _default_thread_count() -> int:
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        count = os.environ.get(name, "").partition(",")[0].strip()
        if count.isdecimal() and int(count):
            is_capped = torch.backends.mkl.is_available() and os.environ.get("MKL_DYNAMIC", "").lower() != "false"
            return min(int(count), _physical_cores()) if is_capped else int(count)
    return _physical_cores()


def _physical_cores() -> int:
    """torch's default. It is fixed at import, where the launcher had to ask for one thread."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in cpus})
    except OSError:
        return len(cpus)
