"""The main node's side of the rendezvous."""

from __future__ import annotations

import contextlib
import functools
import socket
import sys
import time
from dataclasses import dataclass
from typing import NoReturn

from distcore.cluster.network import addresses_of, is_loopback
from distcore.errors import LaunchError
from distcore.launch.connection import Connection, Message, encode
from distcore.launch.early_stop import EarlyStop
from distcore.launch.loop import Loop
from distcore.launch.model import new_job_id
from distcore.launch.nodes.identity import first_difference
from distcore.launch.nodes.listeners import listen
from distcore.launch.nodes.placement import Roster
from distcore.launch.nodes.rendezvous import POLL_INTERVAL, PROTOCOL, JoinRequest, read_roster
from distcore.launch.process.spawn import allow_open_files

#: How many connections are kept open before they have sent their hello message.
_MAX_UNIDENTIFIED = 256
_PING_TIMEOUT = 3.0
_MAX_WARNINGS = 5


@dataclass
class _Member:
    """A node that has joined."""

    connection: Connection
    address: str
    workers: int
    ports: list[int]


class RendezvousServer:
    """Admits the job's other nodes, turns away everything else, and tells the nodes of each other."""

    def __init__(self, request: JoinRequest) -> None:
        self._request = request
        self._num_nodes = request.placement.num_nodes
        self._loop = Loop()
        self._unidentified: list[Connection] = []
        self._members: dict[int, _Member] = {}
        #: Nodes that claim a node rank that is taken. Each is held until the earlier node answers a ping or fails to.
        self._replacements: dict[int, _Member] = {}
        self._warnings: set[str] = set()

    def run(self, early_stop: EarlyStop) -> Roster:
        request = self._request
        allow_open_files(self._num_nodes + _MAX_UNIDENTIFIED)
        deadline = time.monotonic() + request.settings.join_timeout
        # The listeners close before any node is answered, since rank 0 is about to need their port.
        with contextlib.ExitStack() as stack:
            stack.callback(self._loop.close)
            for listener in listen(request.placement, request.port):
                stack.enter_context(listener)
                listener.setblocking(False)
                self._loop.watch(listener.fileno(), functools.partial(self._accept, listener))
            while not self._is_complete():
                early_stop.raise_if_overdue()
                if time.monotonic() > deadline and not self._replacements:
                    self._abort(self._timeout_message())
                self._loop.run_until(self._is_complete, POLL_INTERVAL)
        for connection in self._unidentified:
            connection.socket.close()
        return self._send_roster()

    def _is_complete(self) -> bool:
        return len(self._members) == self._num_nodes - 1 and not self._replacements

    def _timeout_message(self) -> str:
        absent = [str(node) for node in range(1, self._num_nodes) if node not in self._members]
        names = ", ".join(absent[:20]) + (f" and {len(absent) - 20} more" if len(absent) > 20 else "")
        return (
            f"node {names} of {self._num_nodes} did not come to {self._request.endpoint} within "
            f"{self._request.settings.join_timeout:g} s; "
            "check that it started and can reach that address, or raise --join-timeout"
        )

    def _send_roster(self) -> Roster:
        request = self._request
        members = [self._members[node] for node in sorted(self._members)]
        connections = [member.connection for member in members]
        own_addresses = [_ip_address(connection.socket.getsockname()[0]) for connection in connections]
        main = next((address for address in own_addresses if not is_loopback(address)), own_addresses[0])
        nodes = [(request.placement.local_address or main, request.workers, request.ports)]
        nodes += [(member.address, member.workers, tuple(member.ports)) for member in members]
        message = {"protocol": PROTOCOL, "job": request.placement.job_id or new_job_id(), "nodes": nodes}
        data = encode(message)  # once, or the cost would grow with the square of the number of nodes
        for connection in connections:
            connection.send(data)
        # This node's ranks must use the address that the other nodes reached, and here the name may mean 127.0.1.1.
        name = request.placement.main_address
        return read_roster(message, name if main in addresses_of(name) else main, connections)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connected, endpoint = listener.accept()
            connection = Connection(connected)
        except OSError:
            return
        self._unidentified.append(connection)
        self._loop.watch(connected.fileno(), functools.partial(self._read, connection, _ip_address(endpoint[0])))
        if len(self._unidentified) > _MAX_UNIDENTIFIED:
            self._drop(self._unidentified[0])

    def _drop(self, connection: Connection) -> None:
        """A node that is dropped may join again, as when its pod restarts."""
        self._loop.unwatch(connection.socket.fileno())
        connection.socket.close()
        if connection in self._unidentified:
            self._unidentified.remove(connection)
            return
        self._loop.cancel(("ping", connection.node))
        replacement = self._replacements.pop(connection.node, None)
        if self._members[connection.node].connection is connection:
            del self._members[connection.node]
            if replacement:
                self._members[connection.node] = replacement

    def _read(self, connection: Connection, address: str) -> None:
        if not connection.receive():
            return self._drop(connection)
        messages = connection.inbox
        connection.inbox = []
        if messages and connection in self._unidentified:
            self._admit(connection, messages[0], address)
        elif messages and connection.node in self._replacements:  # the earlier node has answered the ping
            self._abort_for_node_rank(self._replacements[connection.node].connection)

    def _admit(self, connection: Connection, hello: Message, address: str) -> None:
        protocol = hello.get("protocol")
        if protocol != PROTOCOL and str(protocol).startswith("distcore/"):
            connection.send({"protocol": protocol, "error": "node 0 has another version of distcore; install the same"})
        if not _is_hello(hello):
            return self._drop(connection)
        node = hello["node"]
        connection.node = node
        connection.host = hello["host"][:255]
        reason = self._why_another_job(hello)
        if reason:
            return self._turn_away(connection, reason)
        differing = self._differences(hello, "config") or self._differences(hello, "flags")
        if differing:
            problem = f"node {node} ({connection.host}) and node 0 have different configs, in {differing}"
            self._abort(f"{problem}; give every node the same one", connection)
        if node in self._replacements or not 0 < node < self._num_nodes:
            self._abort_for_node_rank(connection)
        self._unidentified.remove(connection)
        member = _Member(connection, str(hello.get("address") or address), hello["workers"], hello["ports"])
        earlier = self._members.get(node)
        if earlier:
            # A node that lost power or its address could not close its connection, so this may be the same node again.
            self._replacements[node] = member
            earlier.connection.send({"protocol": PROTOCOL, "ping": True})
            self._loop.after(("ping", node), _PING_TIMEOUT, lambda: self._drop(earlier.connection))
        else:
            self._members[node] = member

    def _why_another_job(self, hello: Message) -> str | None:
        """Jobs are told apart by their ids. Where neither has one, they are told apart by command and config."""
        ours = self._request.hello
        if hello.get("job") != ours["job"]:
            return "the two have different job ids; give each job its own --main-port"
        if ours["job"] is not None:
            return None
        difference = first_difference(ours["command"], hello["command"])
        if difference:
            return (
                f"the two commands differ in {difference}; give each job its own --main-port, "
                "or, if this is one job, give all of its nodes the same --job-id"
            )
        differing = self._differences(hello, "config")
        if differing:
            return (
                f"the two have different configs, in {differing}; give each job its own --main-port, "
                "or, if this is one job, give all of its nodes the same config"
            )
        return None

    def _differences(self, hello: Message, part: str) -> str:
        """The keys in which that part of another node's hello differs from ours."""
        ours = self._request.hello[part]
        theirs = hello[part]
        return ", ".join(sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)))[:200]

    def _turn_away(self, connection: Connection, reason: str) -> None:
        connection.send(
            {"protocol": PROTOCOL, "error": f"another job is waiting at {self._request.endpoint}: {reason}"}
        )
        warning = f"turned away a launcher on {connection.host}, and still waiting: {reason}"
        if warning not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(warning)
            print(f"distcore: warning: {warning}", file=sys.stderr, flush=True)
        self._drop(connection)

    def _abort_for_node_rank(self, connection: Connection) -> NoReturn:
        problem = f"node {connection.node} ({connection.host}) has a node rank that is taken or out of range"
        self._abort(f"{problem}; give each node its own", connection)

    def _abort(self, problem: str, *newcomers: Connection) -> NoReturn:
        known = [member.connection for member in (*self._members.values(), *self._replacements.values())]
        for connection in {*newcomers, *known}:
            connection.send({"protocol": PROTOCOL, "error": problem})
        raise LaunchError(problem)


def _is_hello(message: Message) -> bool:
    shape = {
        "protocol": str,
        "node": int,
        "host": str,
        "config": dict,
        "flags": dict,
        "command": list,
        "workers": int,
        "ports": list,
    }
    return (
        all(type(message.get(key)) is kind for key, kind in shape.items())
        and message["protocol"] == PROTOCOL
        and message["workers"] >= 0
        and all(type(port) is int for port in message["ports"])
        and all(type(forms) is list and all(type(form) is str for form in forms) for forms in message["command"])
    )


def _ip_address(text: str) -> str:
    return text.removeprefix("::ffff:")
