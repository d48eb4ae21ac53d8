"""A connection between two nodes' launchers: one bounded JSON object a line."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Any

_LONGEST_MESSAGE = 1 << 20
# A node that loses power sends nothing; these notice within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        #: The node at the other end, once it is known.
        self.node, self.host = 0, ""
        #: Messages that have arrived and wait for their reader.
        self.inbox: list[dict[str, Any]] = []
        self._buffer = b""
        connection.settimeout(5)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (_KEEPALIVE | {"TCP_NODELAY": 1}).items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, **message: Any) -> None:
        """A link that has broken shows when it is next read."""
        with contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> bool:
        """Read once into ``inbox``. False where the peer has gone, or does not speak our protocol."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return False
        if not data or len(self._buffer) > _LONGEST_MESSAGE or not all(isinstance(each, dict) for each in messages):
            return False
        self.inbox += messages
        return True
