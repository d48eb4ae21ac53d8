"""Before any rank starts, the nodes meet at the main address and agree on which node runs which ranks.

This module has the protocol and the client. The main node runs the server, in ``rendezvous_server``.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import select
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from distcore.cluster.environment import Node
from distcore.cluster.network import route_to
from distcore.config.job import Config
from distcore.errors import LaunchError
from distcore.launch.connection import Connection, Message
from distcore.launch.early_stop import EarlyStop
from distcore.launch.model import Script, Settings
from distcore.launch.nodes.identity import fingerprint
from distcore.launch.nodes.placement import DEFAULT_PORT, Placement, Roster

PROTOCOL = "distcore/3"
#: How often a waiting node checks whether it has been told to stop.
POLL_INTERVAL = 0.2


@dataclass(frozen=True, kw_only=True)
class JoinRequest:
    """What this node sends to the main node when it joins."""

    placement: Placement
    config: Config
    script: Script
    settings: Settings
    workers: int
    ports: tuple[int, ...]

    @property
    def port(self) -> int:
        return self.placement.main_port or DEFAULT_PORT

    @property
    def endpoint(self) -> str:
        return f"{self.placement.main_address}:{self.port}"

    @functools.cached_property
    def hello(self) -> Message:
        """Each config key is sent as a digest, so that a difference can be named without revealing a secret."""
        values = {name: value for name, value in self.config.to_dict().items() if value not in ({}, None)}
        values["resources"] = (self.placement.num_nodes, self.config.resources.accelerator)  # workers may differ
        texts = {name: json.dumps(value, sort_keys=True, default=str) for name, value in values.items()}
        return {
            "protocol": PROTOCOL,
            "job": self.placement.job_id,
            "node": self.placement.node_rank,
            "host": socket.gethostname(),
            "address": self.placement.local_address,
            "config": {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()},
            "flags": {"--max-restarts": self.settings.max_restarts, "--hang-timeout": self.settings.hang_timeout},
            "command": fingerprint(self.script, self.placement.node_rank, self._own_names()),
            "workers": self.workers,
            "ports": list(self.ports),
        }

    def _own_names(self) -> list[str]:
        host = socket.gethostname()
        names = [host, host.partition(".")[0], self.placement.local_address or ""]
        with contextlib.suppress(LaunchError):  # the main node's name may resolve only for the other nodes
            names.append(route_to(self.placement.main_address).address)
        return names


def read_roster(message: Message, main_address: str, connections: Sequence[Connection]) -> Roster:
    nodes = []
    first = 0
    for address, workers, ports in message["nodes"]:
        nodes.append(Node(address=str(address), ranks=range(first, first + workers), ports=tuple(map(int, ports))))
        first += workers
    for connection in connections:
        connection.ranks = nodes[connection.node].ranks
    return Roster(nodes=tuple(nodes), main_address=main_address, job_id=str(message["job"]), connections=connections)


def join_main_node(request: JoinRequest, early_stop: EarlyStop) -> Roster:
    """Keep trying: the main node may be late, and on some clusters its name resolves only once it is up."""
    timeout = request.settings.join_timeout
    address = request.placement.main_address
    deadline = time.monotonic() + timeout
    cause = "no answer"
    while (seconds_left := deadline - time.monotonic()) > 0:
        early_stop.raise_if_overdue()
        try:
            connection = Connection(socket.create_connection((address, request.port), min(seconds_left, 5)))
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        else:
            connection.host = address
            roster = _wait_for_roster(connection, request, early_stop)
            if roster:
                return roster
            connection.socket.close()
            cause = "what listens there did not answer as a launcher of this version of distcore does"
        time.sleep(POLL_INTERVAL)
    raise LaunchError(
        f"node 0 did not come to {request.endpoint} within {timeout:g} s ({cause}); "
        "check that it started and that the address is its own, or raise --join-timeout"
    )


def _wait_for_roster(connection: Connection, request: JoinRequest, early_stop: EarlyStop) -> Roster | None:
    connection.send(request.hello)
    # A little longer than the main node waits, so that it can name the missing nodes.
    deadline = time.monotonic() + request.settings.join_timeout + 2
    while (message := _next_message(connection, deadline, early_stop)) and "ping" in message:
        connection.send({"pong": True})
    if message is None or message.get("protocol") != PROTOCOL:
        return None
    if "error" in message:
        raise LaunchError(str(message["error"]))
    try:
        roster = read_roster(message, request.placement.main_address, [connection])
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    return roster if len(roster.nodes) == request.placement.num_nodes else None


def _next_message(connection: Connection, deadline: float, early_stop: EarlyStop) -> Message | None:
    readable = select.poll()
    readable.register(connection.socket, select.POLLIN)
    while not connection.inbox:
        early_stop.raise_if_overdue()
        if time.monotonic() > deadline or (readable.poll(POLL_INTERVAL * 1000) and not connection.receive()):
            return None
    return connection.inbox.pop(0)
