"""Addresses, interfaces and ports of this host. Nothing here sends a packet, beyond looking up a name."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distcore.errors import LaunchError

LOOPBACK = "127.0.0.1"
# Below the kernel's range for outgoing connections, any of which could take a port between our probe and its use.
_PORTS = range(15000, 29000)
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True, kw_only=True)
class Route:
    """The route to a host: its IP address, and the address and interface that this host uses to reach it."""

    #: The other host's IP address.
    peer: str
    #: This host's IP address on the route.
    address: str
    #: This host's network interface on the route, if the system reports it.
    interface: str | None


def route_to(host: str) -> Route:
    """Find how this host reaches ``host``.

    Debian maps a machine's own name to 127.0.1.1, which no other node can reach. For such a name the route is that
    of the machine's outward interface. A literal loopback address, or ``localhost``, stays on loopback.
    """
    try:
        found = socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)
        family, _, _, _, destination = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(destination)
            peer = str(destination[0])
            address = probe.getsockname()[0]
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot reach {host!r}: {error}; give an address that every node can reach") from None
    interfaces = dict(_interfaces())
    if is_loopback(peer) and host.strip("[]") not in (peer, "localhost"):
        peer = address = next((own for own in interfaces if not is_loopback(own)), address)
    return Route(peer=peer, address=address, interface=interfaces.get(address))


def listening_address(host: str) -> str:
    """The IP address on which to listen for peers that are told to connect to ``host``.

    It is empty, which means every interface, where this host cannot tell: for an address that is only forwarded here,
    and for a name that has several addresses here or only a loopback one, as a machine's own name has on Debian.
    """
    name = host.strip("[]")
    addresses = addresses_of(name)
    if is_own_name_on_loopback(name, addresses):
        return ""
    own = set(filter(is_own_address, addresses))
    outward = {address for address in own if not is_loopback(address)}
    if len(outward) > 1:
        return ""
    return min(outward or own, default="")  # of localhost's two, that is IPv4's


def addresses_of(name: str) -> list[str]:
    """The IP addresses that a name has here, or none if it does not resolve."""
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def is_own_name_on_loopback(name: str, addresses: Sequence[str]) -> bool:
    """Whether a name means loopback here, and so something else to the other nodes."""
    return name not in (*addresses, "localhost") and all(map(is_loopback, addresses))


def is_own_address(address: str) -> bool:
    try:
        socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET).close()
    except OSError:
        return False
    return True


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> Iterator[tuple[str, str]]:
    """Each local address with its interface, starting with the default route's. It finds none outside Linux."""
    if sys.platform != "linux":
        return
    import fcntl

    default = [row[0] for row in _read_table("/proc/net/route") if row[1] == "00000000"]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for name in sorted((name for _, name in socket.if_nameindex()), key=lambda name: name not in default):
            with contextlib.suppress(OSError):
                yield socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]), name
    for row in _read_table("/proc/net/if_inet6"):
        address = ipaddress.IPv6Address(int(row[0], 16))
        if not address.is_link_local:
            yield str(address), row[-1]


def _read_table(path: str) -> list[list[str]]:
    try:
        with open(path, encoding="utf-8") as file:
            return [line.split() for line in file]
    except OSError:
        return []


def port_is_free(port: int, may_linger: bool = True) -> bool:
    """With ``may_linger``, closed connections may still hold it, which only a server with SO_REUSEADDR accepts."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, may_linger)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def free_port() -> int:
    """Return a free TCP port, which no other distcore job on this host will get while this process runs."""
    return reserve_port()[0]


def reserve_port() -> tuple[int, int]:
    """Return a free TCP port, and a file descriptor that reserves it from other distcore jobs until it is closed.

    The reservation is a UDP socket with the same number, so the job itself can still bind the TCP port.
    """
    for _ in range(1000):
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as reservation, contextlib.suppress(OSError):
            reservation.bind((LOOPBACK, port))
            if port_is_free(port, may_linger=False):
                return port, reservation.detach()
    raise LaunchError(f"found no free port from {_PORTS.start} to {_PORTS.stop - 1}; is loopback up?")
