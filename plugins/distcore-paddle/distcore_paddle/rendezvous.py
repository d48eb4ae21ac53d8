"""Wait for other processes with a time limit. Paddle waits 15 minutes or more, and does not say who is missing."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Iterable, Sequence

import distcore
from distcore_paddle.environment import Endpoint

_POLL_SECONDS = 0.05
_HANDSHAKE_SECONDS = 5
_SHUTDOWN_MESSAGE = b"distcore: the trainers have left"
_TIMEOUT_HINT = "see its output, or raise DISTCORE_JOIN_TIMEOUT"


def connect(endpoint: Endpoint, who: str, seconds: float) -> socket.socket:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            connection = socket.create_connection(endpoint, timeout=min(seconds, _HANDSHAKE_SECONDS))
            if connection.getsockname() != connection.getpeername():  # TCP can connect a socket to itself
                return connection
            connection.close()
        if time.monotonic() > deadline:
            raise distcore.LaunchError(not_listening_message(who, endpoint, seconds))
        time.sleep(_POLL_SECONDS)


def not_listening_message(who: str, endpoint: Endpoint, seconds: float) -> str:
    return f"{who} did not listen at {endpoint[0]}:{endpoint[1]} within {seconds:g} s; {_TIMEOUT_HINT}"


def not_joined_message(ranks: Sequence[int], seconds: float) -> str:
    return f"rank {', '.join(map(str, ranks[:20]))} did not join within {seconds:g} s; {_TIMEOUT_HINT}"


def listening_address(endpoint: Endpoint) -> Endpoint:
    """The endpoint's own address where this host has it, and otherwise every interface. Paddle has only IPv4."""
    host, port = endpoint
    address = distcore.listening_address(host)
    return ("" if ":" in address else address), port


def says(connection: socket.socket, message: bytes) -> bool:
    """Whether that is what the other end sends next."""
    connection.settimeout(_HANDSHAKE_SECONDS)
    try:
        return connection.recv(len(message), socket.MSG_WAITALL) == message
    except OSError:
        return False


def wait_for(endpoints: Iterable[Endpoint], role: str, seconds: float) -> None:
    for number, endpoint in enumerate(endpoints):
        connect(endpoint, f"{role} {number}", seconds).close()


def wait_for_shutdown(endpoint: Endpoint) -> bool:
    """Listen in place of a server that has no model. True if told to shut down, False if a trainer needs it."""
    with socket.create_server(listening_address(endpoint)) as listener, listener.accept()[0] as caller:
        return caller.recv(len(_SHUTDOWN_MESSAGE), socket.MSG_WAITALL) == _SHUTDOWN_MESSAGE


def send_shutdown(servers: Iterable[Endpoint]) -> None:
    for endpoint in servers:
        with contextlib.suppress(distcore.LaunchError, OSError), connect(endpoint, "", _HANDSHAKE_SECONDS) as server:
            server.sendall(_SHUTDOWN_MESSAGE)


def exchange_endpoints(main: Endpoint, rank: int, world_size: int, own: Endpoint, seconds: float) -> list[Endpoint]:
    """Every rank's endpoint, which Paddle needs and most launchers do not set. ``main`` is free again on return."""
    if rank == 0:
        return _collect_endpoints(main, world_size, own, seconds)
    with connect(main, "rank 0", seconds) as connection:
        connection.settimeout(seconds + _HANDSHAKE_SECONDS)
        try:
            connection.sendall(_json_line([rank, *own]))
            answer = json.loads(connection.makefile("rb").readline())
        except (OSError, ValueError):
            message = f"rank 0 at {main[0]}:{main[1]} did not answer"
            raise distcore.LaunchError(f"{message}; see its output, and check what else uses that port") from None
    if isinstance(answer, str):
        raise distcore.LaunchError(answer)
    return [(host, port) for host, port in answer]


def _collect_endpoints(main: Endpoint, world_size: int, own: Endpoint, seconds: float) -> list[Endpoint]:
    deadline = time.monotonic() + seconds
    found = {0: own}
    try:
        listener = socket.create_server(listening_address(main), backlog=socket.SOMAXCONN)
    except OSError as error:
        message = f"rank 0 cannot listen on port {main[1]}: {error.strerror}; choose another MASTER_PORT"
        raise distcore.LaunchError(message) from None
    with contextlib.ExitStack() as stack:
        peers = []
        with listener:  # closed before any reply, or a fast rank would mistake it for Paddle's store
            while len(found) < world_size and time.monotonic() < deadline:
                listener.settimeout(max(deadline - time.monotonic(), _POLL_SECONDS))
                with contextlib.suppress(OSError, ValueError, TypeError):  # a timeout, or another program
                    peer = stack.enter_context(listener.accept()[0])
                    peer.settimeout(_HANDSHAKE_SECONDS)
                    rank, host, port = json.loads(peer.makefile("rb").readline(1024))
                    if rank in range(1, world_size):
                        found[rank] = (host, port)
                        peers.append(peer)
        absent = [rank for rank in range(world_size) if rank not in found]
        problem = absent and not_joined_message(absent, seconds)
        everyone = [found[rank] for rank in sorted(found)]
        answer = _json_line(problem or everyone)
        for peer in peers:
            with contextlib.suppress(OSError):
                peer.sendall(answer)
    if problem:
        raise distcore.LaunchError(problem)
    return everyone


def _json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
