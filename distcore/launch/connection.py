"""A connection between the launchers of two nodes. It carries one JSON object a line, and heartbeats."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any

Message = dict[str, Any]

HEARTBEAT_INTERVAL = 1.0
#: JSON never contains this byte, so the parent process can send it even in the middle of one of the runner's messages.
_HEARTBEAT = b"\0"
_MAX_MESSAGE_BYTES = 1 << 20
_SEND_TIMEOUT = 5
#: No heartbeat is sent during the rendezvous, so at that stage the kernel has to notice a node that has lost power.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000, "TCP_NODELAY": 1}


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


class Connection:
    """One end of the connection."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        #: The node at the other end, once it is known.
        self.node = 0
        self.host = ""
        self.ranks = range(0)
        #: Messages that have arrived and are yet to be handled.
        self.inbox: list[Message] = []
        #: How many heartbeat intervals have passed since anything arrived.
        self.missed_heartbeats = 0
        self._partial_line = b""
        connected.settimeout(_SEND_TIMEOUT)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            if hasattr(socket, option):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, message: Message | bytes) -> None:
        """A failure to send is not raised, since it shows when the connection is next read."""
        try:
            self.socket.sendall(message if isinstance(message, bytes) else encode(message))
        except OSError:
            self.shut_down()  # part of the message may have been sent, so the stream is unusable

    def send_heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self.socket.fileno(), _HEARTBEAT)  # unlike socket.send, this never waits

    def receive(self) -> bool:
        """Read once into ``inbox``. Return False if the other end has gone, or does not speak this protocol."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._partial_line = (self._partial_line + data.replace(_HEARTBEAT, b"")).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return False
        is_valid = len(self._partial_line) <= _MAX_MESSAGE_BYTES and all(
            isinstance(message, dict) for message in messages
        )
        if not (data and is_valid):
            return False
        self.inbox += messages
        self.missed_heartbeats = 0
        return True

    def shut_down(self, how: int = socket.SHUT_RDWR) -> None:
        """Closing would not be enough, because both of the launcher's processes have the socket open."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)
