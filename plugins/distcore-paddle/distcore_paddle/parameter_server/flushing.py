"""Let a trainer have the heter workers send their dense gradients to the servers.

Paddle's client holds up to a dozen of them back until it is flushed, and has no message that flushes another process.
So each trainer keeps a connection to each heter worker, which is made at the worker's port before Paddle takes that.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
from collections.abc import Callable, Sequence

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import Endpoint

_HELLO = b"distcore: a trainer"
_REQUEST = b"?"
_DONE = b"!"


class HeterWorkers:
    """A trainer's connections. ``seconds`` limits each wait."""

    def __init__(self, endpoints: Sequence[Endpoint], seconds: float) -> None:
        self._connections = []
        for number, endpoint in enumerate(endpoints):
            connection = rendezvous.connect(endpoint, f"heter worker {number}", seconds)
            connection.settimeout(seconds)
            connection.sendall(_HELLO)
            self._connections.append(connection)
        self._await_answers()

    def flush(self) -> None:
        """Wait until the servers have the dense gradients of every batch that this trainer has finished."""
        for connection in self._connections:
            with contextlib.suppress(OSError):  # the wait for its answer reports it
                connection.sendall(_REQUEST)
        self._await_answers()

    def _await_answers(self) -> None:
        for number, connection in enumerate(self._connections):
            answer = b""
            with contextlib.suppress(OSError):
                answer = connection.recv(len(_DONE))
            if answer != _DONE:
                raise distcore.LaunchError(f"heter worker {number} does not answer; see its output")


def accept_trainers(own: Endpoint, trainers: int, seconds: float) -> list[socket.socket]:
    """A heter worker's connections. Its port is free again before any trainer goes on."""
    connections: list[socket.socket] = []
    with socket.create_server(rendezvous.listening_address(own), backlog=socket.SOMAXCONN) as listener:
        listener.settimeout(seconds)
        while len(connections) < trainers:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise distcore.LaunchError(
                    f"only {len(connections)} of {trainers} trainers reached this heter worker within {seconds:g} s; "
                    "see their output, or raise DISTCORE_JOIN_TIMEOUT"
                ) from None
            if rendezvous.says(connection, _HELLO):
                connections.append(connection)
            else:  # such as a cluster's probe of the port
                connection.close()
    for connection in connections:
        connection.sendall(_DONE)
    return connections


def answer_trainers(connections: Sequence[socket.socket], flush: Callable[[], None]) -> None:
    """Flush whenever a trainer asks, for as long as the process lives."""
    selector = selectors.DefaultSelector()
    for connection in connections:
        selector.register(connection, selectors.EVENT_READ, connection)
    while True:
        for key, _ in selector.select():
            connection = key.data
            if rendezvous.says(connection, _REQUEST):
                flush()
                with contextlib.suppress(OSError):
                    connection.sendall(_DONE)
            else:  # it has left, and the servers may have too
                selector.unregister(connection)
