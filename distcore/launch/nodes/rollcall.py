"""Before any rank starts, the nodes meet at the main address and agree on who runs what."""

from __future__ import annotations

import functools
import hashlib
import json
import selectors
import socket
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from distcore.cluster.environment import Node
from distcore.cluster.network import is_loopback, route_to
from distcore.config.job import Config
from distcore.errors import LaunchError
from distcore.launch.model import Roster, new_job_id
from distcore.launch.nodes.link import Link
from distcore.launch.nodes.place import DEFAULT_PORT, Place

_PROTOCOL = "distcore/1"
_MOST_STRANGERS = 256


@dataclass(frozen=True, kw_only=True)
class Seat:
    """This node's part in the job."""

    place: Place
    config: Config
    workers: int
    ports: tuple[int, ...]
    timeout: float

    @property
    def port(self) -> int:
        return self.place.main_port or DEFAULT_PORT

    @property
    def venue(self) -> str:
        return f"{self.place.main_address}:{self.port}"

    @functools.cached_property
    def hello(self) -> dict[str, Any]:
        """The config travels as a digest of each key, which names a difference and keeps a secret."""
        values = {name: value for name, value in self.config.to_dict().items() if value not in ({}, None)}
        values["resources"] = (self.place.num_nodes, self.config.resources.accelerator)  # workers may differ
        texts = {name: json.dumps(value, sort_keys=True, default=str) for name, value in values.items()}
        return {
            "protocol": _PROTOCOL,
            "job": self.place.job_id,
            "node": self.place.node_rank,
            "host": socket.gethostname(),
            "config": {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()},
            "workers": self.workers,
            "ports": list(self.ports),
        }


def roll_call(seat: Seat) -> Roster:
    return _Chair(seat).hold() if seat.place.node_rank == 0 else _answer(seat)


def _roster(message: dict[str, Any], main_address: str, links: list[Link]) -> Roster:
    nodes, first = [], 0
    for address, workers, ports in message["nodes"]:
        nodes.append(Node(address=str(address), ranks=range(first, first + workers), ports=tuple(map(int, ports))))
        first += workers
    return Roster(nodes=tuple(nodes), main_address=main_address, job_id=str(message["job"]), links=links)


def _resolves_to(name: str, address: str) -> bool:
    try:
        return address in {entry[4][0] for entry in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return False


def _is_hello(message: dict[str, Any]) -> bool:
    shape = {"protocol": str, "node": int, "host": str, "config": dict, "workers": int, "ports": list}
    return (
        all(type(message.get(key)) is kind for key, kind in shape.items())
        and message["protocol"] == _PROTOCOL
        and message["workers"] > 0
        and all(type(port) is int for port in message["ports"])
    )


def _listen(seat: Seat) -> socket.socket:
    """On every interface, since the main address may be a name that only the other nodes resolve correctly."""
    host = ""
    try:
        if is_loopback(peer := route_to(seat.place.main_address).peer):
            host = peer
    except LaunchError:
        pass
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, seat.port), family=family, dualstack_ipv6=both, backlog=1024)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise LaunchError(f"cannot listen on port {seat.port}: {reason}; choose another --main-port") from None


def _address(endpoint: tuple[Any, ...]) -> str:
    return str(endpoint[0]).removeprefix("::ffff:")


class _Chair:
    """The main node's side."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._selector = selectors.DefaultSelector()
        self._strangers: list[Link] = []
        self._present: dict[int, tuple[Link, list[Any]]] = {}

    def hold(self) -> Roster:
        seat, deadline = self._seat, time.monotonic() + self._seat.timeout
        # The listener closes before anyone is answered, since rank 0 is about to need its port.
        with _listen(seat) as listener, self._selector:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))
            while len(self._present) < seat.place.num_nodes - 1:
                if (left := deadline - time.monotonic()) <= 0:
                    absent = [str(node) for node in range(1, seat.place.num_nodes) if node not in self._present]
                    names = ", ".join(absent[:20]) + (f" and {len(absent) - 20} more" if len(absent) > 20 else "")
                    self._call_off(
                        f"node {names} of {seat.place.num_nodes} did not come to {seat.venue} within "
                        f"{seat.timeout:g} s; check that it started and can reach that address, or raise --join-timeout"
                    )
                for key, _ in self._selector.select(min(left, 86400)):
                    if key.fileobj.fileno() >= 0:  # type: ignore[union-attr]
                        key.data()
            for link in self._strangers:
                link.socket.close()
        links, entries = map(list, zip(*(self._present[node] for node in sorted(self._present)), strict=True))
        own = [_address(link.socket.getsockname()) for link in links]
        main = next((address for address in own if not is_loopback(address)), own[0])
        job_id = seat.place.job_id or new_job_id()
        message = {"protocol": _PROTOCOL, "job": job_id, "nodes": [[main, seat.workers, seat.ports], *entries]}
        for link in links:
            link.send(**message)
        # Our own ranks must go where the other nodes went, and here the name may mean 127.0.1.1.
        name = seat.place.main_address
        return _roster(message, name if _resolves_to(name, main) else main, links)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, endpoint = listener.accept()
            link = Link(connection)
        except OSError:
            return
        self._strangers.append(link)
        self._selector.register(
            connection, selectors.EVENT_READ, functools.partial(self._hear, link, _address(endpoint))
        )
        if len(self._strangers) > _MOST_STRANGERS:
            self._drop(self._strangers[0])

    def _drop(self, link: Link) -> None:
        self._selector.unregister(link.socket)
        link.socket.close()
        if link in self._strangers:
            self._strangers.remove(link)
        else:
            del self._present[link.node]  # it may come again: its pod may be restarting

    def _hear(self, link: Link, address: str) -> None:
        if not link.receive():
            return self._drop(link)
        if not link.inbox or link not in self._strangers:
            return link.inbox.clear()
        hello, ours = link.inbox.pop(0), self._seat.hello
        if not _is_hello(hello):
            return self._drop(link)
        if hello.get("job") != ours["job"]:
            link.send(protocol=_PROTOCOL, error="another job is using the main port; choose another --main-port")
            return self._drop(link)
        link.node, link.host = hello["node"], hello["host"][:255]
        who, theirs = f"node {link.node} ({link.host})", hello["config"]
        if differing := sorted(key for key in {*theirs, *ours["config"]} if theirs.get(key) != ours["config"].get(key)):
            keys = ", ".join(differing)[:200]
            self._call_off(f"{who} and node 0 have different configs, in {keys}; give every node the same one", link)
        if link.node in self._present or not 0 < link.node < self._seat.place.num_nodes:
            self._call_off(f"{who} has a node rank that is taken or out of range; give each node its own", link)
        self._strangers.remove(link)
        self._present[link.node] = (link, [address, hello["workers"], hello["ports"]])

    def _call_off(self, problem: str, *newcomers: Link) -> NoReturn:
        for link in (*newcomers, *(link for link, _ in self._present.values())):
            link.send(protocol=_PROTOCOL, error=problem)
        raise LaunchError(problem)


def _answer(seat: Seat) -> Roster:
    """Keep trying: the main node may be late, and on some clusters its name resolves only once it is up."""
    deadline, cause = time.monotonic() + seat.timeout, "no answer"
    while (left := deadline - time.monotonic()) > 0:
        try:
            with socket.create_connection((seat.place.main_address, seat.port), min(left, 5)) as connection:
                link = Link(connection.dup())
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
        else:
            link.host = seat.place.main_address
            if roster := _await_roster(link, seat):
                return roster
            link.socket.close()
            cause = "what listens there did not answer the roll call"
        time.sleep(0.2)
    raise LaunchError(
        f"node 0 did not come to {seat.venue} within {seat.timeout:g} s ({cause}); "
        "check that it started and that the address is its own, or raise --join-timeout"
    )


def _await_roster(link: Link, seat: Seat) -> Roster | None:
    link.send(**seat.hello)
    deadline = time.monotonic() + seat.timeout + 2  # longer than the main node's wait, so that it can name the absent
    while not link.inbox:
        link.socket.settimeout(min(max(deadline - time.monotonic(), 0.001), 1e8))
        if not link.receive() or time.monotonic() > deadline:
            return None
    link.socket.settimeout(5)
    message = link.inbox.pop(0)
    if message.get("protocol") != _PROTOCOL:
        return None
    if "error" in message:
        raise LaunchError(str(message["error"]))
    try:
        roster = _roster(message, seat.place.main_address, [link])
    except (KeyError, TypeError, ValueError):
        return None
    return roster if len(roster.nodes) == seat.place.num_nodes else None
