"""Process groups that work on CPUs and have time limits, for which fleet has no public way. Paddle 3.0 to 3.3."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import math
import os
import signal
import socket
import stat
import time
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.workarounds import original, replace

_ARRIVALS = "distcore/arrivals"
#: Reading the time limit from the environment takes longer than most waits.
_SOON_SECONDS = 0.1
_barrier_numbers = itertools.count(1)
#: The signals that a script, its loader's workers or the cluster send, and that Python may have a handler for.
_HANDLED_SIGNALS = [
    signal.Signals[f"SIG{name}"] for name in ("CHLD", "TERM", "INT", "HUP", "USR1", "USR2", "ALRM", "PROF", "WINCH")
]


@contextlib.contextmanager
def _holding_signals() -> Iterator[None]:
    """Paddle's store fails for good if a signal interrupts a read. A thread that starts in here never gets one."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def init(native: fleet.DistributedStrategy, is_on_cpu: bool) -> None:
    strategy: Any = copy.deepcopy(native)
    if is_on_cpu:
        # PipelineLayer reads a device's number, which a CPU build never sets, and gloo has only plain send and recv.
        paddle.distributed.ParallelEnv._device_id = 0
        strategy.hybrid_configs = {"pp_configs": {"use_batch_p2p_comm": False}}
        strategy.pipeline_configs = {"enable_partial_send_recv": False}
    # Otherwise fleet keeps the groups of an earlier init(), whatever degrees it is given now.
    replace(topology, "_HYBRID_PARALLEL_GROUP", None)
    with _holding_signals():
        fleet.init(is_collective=True, strategy=strategy)


def reread_variables() -> None:
    """New groups take their timeout from a cached ParallelEnv, which may have been read before it was exported."""
    replace(paddle.distributed.parallel, "_global_parallel_env", None)


def separate_gloo_stores(address: str, seconds: float) -> None:
    """Give each gloo subgroup a store of its own, on its first rank.

    Paddle has them all write their addresses under the keys "0", "1" and so on of one store. A rank that is ahead
    then reads an earlier group's address, and its connection is refused.
    """
    collective = paddle.distributed.collective
    create = original(collective, "_new_process_group_impl")

    @functools.wraps(create)
    def create_with_own_store(
        backend: str, store: Any, rank: int, size: int, name: str, *rest: Any, **options: Any
    ) -> Any:
        if backend == "gloo":
            key = f"distcore/{name}"
            if rank == 0:
                store.set(key, f"{address}:{distcore.free_port()}")
            host, _, port = store.get(key).decode().rpartition(":")
            if rank:  # Paddle would try again only every three seconds
                rendezvous.connect((host, int(port)), f"the first rank of {name}", seconds).close()
            store = paddle.base.core.TCPStore(host, int(port), rank == 0, size, max(round(seconds), 1))
        return create(backend, store, rank, size, name, *rest, **options)

    replace(collective, "_new_process_group_impl", create_with_own_store)


def send_store_requests_at_once(port: int) -> None:
    """Turn Nagle's algorithm off on the connections to the store.

    Paddle writes each request to its store in pieces, so Nagle's algorithm holds every one back for 40 ms.

    Paddle does not expose the connection's descriptor, so this looks for the sockets that lead to the store's port.
    """
    if socket.getdefaulttimeout() is not None:  # wrapping a descriptor would then make it non-blocking, for Paddle too
        return
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.family != socket.AF_UNIX and connection.getpeername()[1] == port:
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def wait_for_slow_ranks() -> None:
    """Wait at the store, for PADDLE_PG_TIMEOUT. Paddle's gloo gives up after 30 seconds, whatever that is set to."""
    wanted = next(_barrier_numbers) * paddle.distributed.get_world_size()
    started = time.monotonic()
    arrivals = _add_arrivals(1)
    while arrivals < wanted:
        waited = time.monotonic() - started
        seconds = paddle.distributed.ParallelEnv().pg_timeout / 1000 if waited > _SOON_SECONDS else math.inf
        if waited > seconds:
            message = f"{wanted - arrivals} rank(s) did not reach this collective within {seconds:g} s"
            raise distcore.LaunchError(f"{message}; see their output, or raise collective_timeout")
        time.sleep(min(waited / 30, 0.1))
        arrivals = _add_arrivals(0)


def release_waiting_ranks() -> None:
    """Let the other ranks go on into gloo, which notices that this rank has failed."""
    with contextlib.suppress(RuntimeError, ValueError, OSError):  # rank 0, and its store, may have gone first
        _add_arrivals(2**40)


def _add_arrivals(count: int) -> int:
    """Return the arrivals at all barriers so far."""
    with _holding_signals():
        return int(paddle.base.core.create_or_get_global_tcp_store().add(_ARRIVALS, count))
