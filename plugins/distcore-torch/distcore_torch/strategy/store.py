"""The rendezvous of the ranks at rank 0's TCPStore. Importing this imports torch.

torch's store would listen on every interface, so it is given a socket on the job's address. Where rank 0 cannot tell
which of its addresses that is, the ranks meet on every interface, say which one they came to, and move there.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

import distcore

_BACKLOG = 4096
_setup_count = itertools.count()


@dataclass(frozen=True)
class _Connection:
    """A rank's connection to the store."""

    store: dist.TCPStore
    #: Whether this rank has opened the store's port, on every interface.
    listens_everywhere: bool


#: Kept for the life of the process, or in a second ``setup()`` a fast rank could reach the old store.
_connections: dict[tuple[str, int], _Connection] = {}


def wait_for_all_ranks(environment: distcore.ClusterEnvironment, seconds: float) -> dist.Store:
    """Return a store once every rank has reached it. torch's own wait lasts half an hour and names no missing rank."""
    host = environment.main_address
    port = environment.main_port
    rank = environment.global_rank or 0
    if not host or not port:
        raise distcore.LaunchError(f"{environment.name} does not say where rank 0 is; set MASTER_ADDR and MASTER_PORT")
    if (host, port) not in _connections:
        _connections[host, port] = _connect(host, port, rank, seconds)
    first = _connections[host, port]
    prefix = f"distcore/{environment.restart_count}/{next(_setup_count)}"
    store = dist.PrefixStore(prefix, first.store)
    keys = [f"arrived/{number}" for number in range(environment.world_size)]
    listener = None
    with _naming_absent_ranks(store, keys, seconds):
        _meet(store, keys, rank, _address_from_afar(host), seconds)
        if rank == 0:
            if first.listens_everywhere:
                listener = _listen_where_reached({address.decode() for address in store.multi_get(keys)})
            store.set("moved to", json.dumps(listener.getsockname()[:2] if listener else None))
        moved_to = json.loads(store.get("moved to"))
    if moved_to is None:
        return store
    new_host, new_port = moved_to
    moved = _tcp_store(new_host, new_port, listener is not None, listener, seconds)
    store = dist.PrefixStore(prefix, moved)
    with _naming_absent_ranks(store, keys, seconds):
        _meet(store, keys, rank, "", seconds)
    _connections[host, port] = _Connection(moved, listens_everywhere=False)  # which closes the first, now unused
    return store


def _connect(host: str, port: int, rank: int, seconds: float) -> _Connection:
    is_server = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = distcore.listening_address(host) if is_server else None
    listener = None
    if address:
        with contextlib.suppress(OSError):  # the script's own earlier store may have the port, which is then shared
            listener = _listen(address, port)
    try:
        store = _tcp_store(host, port, is_server, listener, seconds)
    except RuntimeError as error:
        problem = "cannot listen on" if is_server else f"waited {seconds:g} s in vain for rank 0 at"
        raise distcore.LaunchError(f"rank {rank} {problem} {host}:{port}; check MASTER_ADDR and MASTER_PORT") from error
    return _Connection(store, listens_everywhere=address == "")


def _tcp_store(host: str, port: int, is_server: bool, listener: socket.socket | None, seconds: float) -> dist.TCPStore:
    descriptor = listener.detach() if listener else None
    timeout = timedelta(seconds=seconds)
    return dist.TCPStore(
        host, port, None, is_server, timeout, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor
    )


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=_BACKLOG)


def _address_from_afar(host: str) -> str:
    """The IP address by which this rank reaches rank 0's host; empty if it is on that host itself."""
    try:
        route = distcore.route_to(host)
    except distcore.LaunchError:
        return host  # torch has found a way there, but we cannot tell which
    return "" if route.peer == route.address else route.peer


def _listen_where_reached(addresses: set[str]) -> socket.socket | None:
    """A socket on the address that the ranks came to. None if they came to several, or to one that is forwarded."""
    first, *others = (addresses - {""}) or {"127.0.0.1"}
    address = "" if others else distcore.listening_address(first)
    return _listen(address, 0) if address else None


def _meet(store: dist.Store, keys: list[str], rank: int, note: str, seconds: float) -> None:
    store.set(keys[rank], note)
    if store.add("arrivals", 1) == len(keys):
        store.set("complete", "")
    store.wait(["complete"], timedelta(seconds=seconds))


@contextlib.contextmanager
def _naming_absent_ranks(store: dist.Store, keys: list[str], seconds: float) -> Iterator[None]:
    try:
        yield
    except dist.DistStoreError:
        absent = ", ".join([str(number) for number, key in enumerate(keys) if not store.check([key])][:20])
        raise distcore.LaunchError(
            f"rank {absent} did not join within {seconds:g} s; see its output, or raise DISTCORE_JOIN_TIMEOUT"
        ) from None
    except dist.DistNetworkError as error:
        raise distcore.LaunchError("rank 0 left before every rank had joined; see its output") from error
