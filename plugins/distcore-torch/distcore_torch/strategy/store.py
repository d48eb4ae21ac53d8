"""The rendezvous of the ranks at rank 0's TCPStore. Importing this imports torch."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import itertools
import os
import socket
from datetime import timedelta

import torch.distributed as dist

import distcore

_BACKLOG = 4096
_setup_count = itertools.count()


def wait_for_all_ranks(environment: distcore.ClusterEnvironment, seconds: float) -> dist.Store:
    """Return a store once every rank has reached it. torch's own wait lasts half an hour and names no missing rank."""
    host = environment.main_address
    port = environment.main_port
    rank = environment.global_rank
    if not host or not port:
        raise distcore.LaunchError(f"{environment.name} does not say where rank 0 is; set MASTER_ADDR and MASTER_PORT")
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        shared = _tcp_store(host, port, is_server, seconds)
    except RuntimeError as error:
        problem = "cannot listen on" if is_server else f"waited {seconds:g} s in vain for rank 0 at"
        raise distcore.LaunchError(f"rank {rank} {problem} {host}:{port}; check MASTER_ADDR and MASTER_PORT") from error
    store = dist.PrefixStore(f"distcore/{environment.restart_count}/{next(_setup_count)}", shared)
    keys = [f"arrived/{number}" for number in range(environment.world_size)]
    try:
        store.set(keys[rank or 0], "")
        if store.add("arrivals", 1) == len(keys):
            store.set("complete", "")
        store.wait(["complete"], timedelta(seconds=seconds))
    except dist.DistStoreError:
        absent = ", ".join([str(number) for number, key in enumerate(keys) if not store.check([key])][:20])
        raise distcore.LaunchError(
            f"rank {absent} did not join within {seconds:g} s; see its output, or raise DISTCORE_JOIN_TIMEOUT"
        ) from None
    except dist.DistNetworkError as error:
        raise distcore.LaunchError("rank 0 left before every rank had joined; see its output") from error
    return store


@functools.cache
def _tcp_store(host: str, port: int, is_server: bool, seconds: float) -> dist.TCPStore:
    """Keep one store for the life of the process, or in a second ``setup()`` a fast rank could reach the old one."""
    # By default the store listens on every interface. A name may mean another address to other nodes, so then it must.
    listener = None
    if is_server:
        # An address that is not this host's, as behind NAT, cannot be bound. And the script's own earlier store may
        # have the port, which is then shared.
        with contextlib.suppress(ValueError, OSError):
            family = socket.AF_INET if ipaddress.ip_address(host).version == 4 else socket.AF_INET6
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG).detach()
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(
        host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener
    )
