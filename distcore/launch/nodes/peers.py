"""The other nodes of a running job. Each is connected to the main node, which relays messages to the rest."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable, Sequence

from distcore.launch.connection import HEARTBEAT_INTERVAL, Connection, Message, encode
from distcore.launch.loop import Loop
from distcore.launch.model import Failure

Handler = Callable[[Message, Connection], None]

#: Counting intervals rather than seconds means that a job that was suspended as a whole loses no node when it resumes.
_MAX_MISSED_HEARTBEATS = 10
_LEAVE_TIMEOUT = 1.0


class Peers:
    """This launcher's connections, and what it has heard through them."""

    def __init__(self, loop: Loop, connections: Sequence[Connection]) -> None:
        self._loop = loop
        self.connections = list(connections)
        self.is_main = all(connection.node != 0 for connection in connections)
        #: The name and host of the first node that was lost or has left.
        self.departed: str | None = None
        #: Whether every worker of every node has exited 0.
        self.all_done = False
        #: Handlers for the events that do not belong to one attempt.
        self.handlers: dict[str, Handler] = {}
        self._unfinished: set[Connection | None] = set()
        self._heartbeat_checks = 0
        self._is_paused = True
        self._on_failure: Callable[[Failure, Connection], None] = lambda failure, source: None
        self._on_message: Handler = lambda message, source: None

    def start_attempt(self, on_failure: Callable[[Failure, Connection], None], on_message: Handler) -> None:
        self._on_failure = on_failure
        self._on_message = on_message
        self._is_paused = False
        self._unfinished = {None, *self.connections}
        for connection in list(self.connections):
            self._loop.watch(connection.socket.fileno(), functools.partial(self._read, connection))
            self._deliver(connection)
        if self.connections:
            self._loop.after(self, HEARTBEAT_INTERVAL, self._check_heartbeats)

    def pause(self) -> None:
        """Keep further messages for the next attempt."""
        self._is_paused = True

    def send(self, message: Message, except_to: Connection | None = None) -> None:
        data = encode(message) if self.connections else b""
        for connection in self.connections:
            if connection is not except_to:
                connection.send(data)

    def send_failure(self, failure: Failure, except_to: Connection | None = None) -> None:
        self.send({"event": "failed", "failure": failure._asdict()}, except_to)

    def report_done(self, connection: Connection | None = None) -> None:
        """The workers of this node, or of the node at ``connection``, have all exited 0."""
        self._unfinished.discard(connection)
        if not self.is_main:
            self.send({"event": "done"})
        elif not self._unfinished:
            self.all_done = True
            self.send({"event": "all done"})

    def leave(self) -> None:
        """Let the last messages arrive first. Closing a socket that has unread heartbeats would discard them."""
        self.pause()
        self._on_failure = lambda failure, source: None
        for connection in self.connections:
            connection.shut_down(socket.SHUT_WR)
            self._loop.watch(connection.socket.fileno(), functools.partial(self._read, connection))
        self._loop.run_until(lambda: not self.connections, _LEAVE_TIMEOUT)
        self.disconnect()

    def disconnect(self) -> None:
        self._loop.cancel(self)
        for connection in list(self.connections):
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._loop.unwatch(connection.socket.fileno())
        self.connections.remove(connection)
        connection.shut_down()

    def _check_heartbeats(self) -> None:
        self._heartbeat_checks += 1
        for connection in list(self.connections):
            connection.missed_heartbeats += 1
            if connection.missed_heartbeats > _MAX_MISSED_HEARTBEATS:
                seconds = _MAX_MISSED_HEARTBEATS * HEARTBEAT_INTERVAL
                self._lose(connection, f"has sent no heartbeat for {seconds:g} s: it is frozen, down or cut off")
            elif self._heartbeat_checks % 3 == 0:
                connection.send_heartbeat()  # in case Ctrl-Z has stopped the parent process, which sends the rest
        self._loop.after(self, HEARTBEAT_INTERVAL, self._check_heartbeats)

    def _read(self, connection: Connection) -> None:
        if connection.receive():
            self._deliver(connection)
        else:
            self._lose(connection, "was lost: its launcher was killed, or the network failed")

    def _lose(self, connection: Connection, reason: str) -> None:
        self._close(connection)
        name = f"node {connection.node}"
        is_first = self.departed is None
        self.departed = self.departed or f"{name} on {connection.host}"
        if is_first and not self.all_done:
            lost = Failure(
                name=name, host=connection.host, code=1, reason=reason, is_root_cause=True, is_lost_node=True
            )
            self._on_failure(lost, connection)

    def _deliver(self, connection: Connection) -> None:
        while connection.inbox and not self._is_paused:
            try:
                self._handle(connection.inbox.pop(0), connection)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                if connection in self.connections:
                    self._lose(connection, f"sent a message that cannot be read ({type(error).__name__}: {error})")
                return

    def _handle(self, message: Message, source: Connection) -> None:
        event = message["event"]
        if event == "done":
            self.report_done(source)
        elif event == "all done":
            self.all_done = True
        elif event == "failed":
            fields = message["failure"]
            self._on_failure(Failure(**{**fields, "code": int(fields["code"]) % 256 or 1}), source)
        else:
            self.handlers.get(event, self._on_message)(message, source)
