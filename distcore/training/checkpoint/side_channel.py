"""Connections for a save in the background, on a framework whose collectives a second thread cannot use."""

from __future__ import annotations

import contextlib
import hmac
import pickle
import secrets
import socket
import time
import weakref
from typing import Any, TypeVar

from distcore.cluster.network import route_to
from distcore.errors import DistcoreError
from distcore.training.workers import Workers

T = TypeVar("T")
_CONNECT_SECONDS = 30
_GREETING_SECONDS = 5
#: A rank may wait for as long as another writes its files.
_LEAST_WAIT_SECONDS = 3600
_TOKEN_BYTES = 32
_NUMBER_BYTES = 8


class SideChannel:
    """Each rank's connection to the main rank. A save exchanges two small messages over it."""

    def __init__(self, rank: int, connections: list[socket.socket]) -> None:
        self._rank = rank
        self._connections = connections
        weakref.finalize(self, _close, connections).atexit = False  # a save may still be under way then

    @classmethod
    def of(cls, strategy: Workers) -> SideChannel | None:
        """Connect the ranks for one save. It returns None on every rank if some rank cannot reach the main one."""
        environment = strategy.environment
        rank = environment.global_rank or 0
        connections: list[socket.socket] = []
        if environment.world_size == 1:
            return cls(rank, connections)
        with contextlib.ExitStack() as stack:
            invitation = None
            if strategy.is_main:
                with contextlib.suppress(OSError, DistcoreError):
                    address = route_to(environment.main_address or "localhost").address
                    family = socket.AF_INET6 if ":" in address else socket.AF_INET
                    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
                    stack.enter_context(listener)
                    invitation = (address, listener.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES))
            # Only ranks learn the token, so nothing is unpickled from anybody else.
            invitation = strategy.broadcast(invitation)
            if invitation is None:
                return None
            address, port, token = invitation
            wanted = environment.world_size - 1 if strategy.is_main else 1
            with contextlib.suppress(OSError):
                if strategy.is_main:
                    connections = _accept(listener, token, wanted)
                else:
                    connection = socket.create_connection((address, port), _CONNECT_SECONDS)
                    connection.sendall(token + rank.to_bytes(_NUMBER_BYTES, "little"))
                    connections = [connection]
        channel = cls(rank, connections)
        if not all(strategy.all_gather(len(connections) == wanted)):
            return None
        for connection in connections:
            connection.settimeout(max(strategy.plan.collective_timeout or 0, _LEAST_WAIT_SECONDS))
        return channel

    def all_gather(self, value: T) -> list[T]:
        try:
            if self._rank:
                _send(self._connections[0], pickle.dumps(value))
                everyones: list[T] = _receive(self._connections[0])
                return everyones
            values = [value, *map(_receive, self._connections)]
            content = pickle.dumps(values)
            for connection in self._connections:
                _send(connection, content)
            return values
        except OSError as error:
            _close(self._connections)  # which ends the other ranks' waits
            raise DistcoreError(f"a rank has left during a save in the background: {error}") from error


def _close(connections: list[socket.socket]) -> None:
    for connection in connections:
        connection.close()


def _accept(listener: socket.socket, token: bytes, count: int) -> list[socket.socket]:
    """The other ranks' connections, in their order."""
    by_rank: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _CONNECT_SECONDS
    while len(by_rank) < count and time.monotonic() < deadline:
        listener.settimeout(max(deadline - time.monotonic(), 0.01))
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        greeting = b""
        with contextlib.suppress(OSError):
            greeting = _read(connection, _TOKEN_BYTES + _NUMBER_BYTES)
        if hmac.compare_digest(greeting[:_TOKEN_BYTES], token):
            by_rank[int.from_bytes(greeting[_TOKEN_BYTES:], "little")] = connection
        else:
            connection.close()
    return [by_rank[rank] for rank in sorted(by_rank)]


def _send(connection: socket.socket, content: bytes) -> None:
    connection.sendall(len(content).to_bytes(_NUMBER_BYTES, "little") + content)


def _receive(connection: socket.socket) -> Any:
    length = int.from_bytes(_read(connection, _NUMBER_BYTES), "little")
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, size: int) -> bytes:
    content = bytearray()
    while len(content) < size:
        part = connection.recv(size - len(content))
        if not part:
            raise ConnectionError("the connection was closed")
        content += part
    return bytes(content)
