"""Open the main node's port, on the address that the job uses and no other."""

from __future__ import annotations

import errno
import socket

from distcore.cluster.network import addresses_of, is_own_name_on_loopback
from distcore.errors import LaunchError
from distcore.launch.nodes.placement import Placement

_BACKLOG = 4096


def listen(placement: Placement, port: int) -> list[socket.socket]:
    """Listen on this node's own addresses among the main address's and ``--local-addr``.

    Where that gives none, as behind NAT or for a name that only the other nodes resolve correctly, the job's address
    cannot be known, and every interface is used.
    """
    listeners = []
    try:
        for address in _addresses_of_job(placement):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            try:
                listeners.append(socket.create_server((address, port), family=family, backlog=_BACKLOG))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # an address of another host
                    raise
        return listeners or [_listen_everywhere(port)]
    except OSError as error:
        for listener in listeners:
            listener.close()
        reason = str(error.strerror).partition(" (")[0]
        raise LaunchError(f"cannot listen on port {port}: {reason}; choose another --main-port") from None


def _addresses_of_job(placement: Placement) -> list[str]:
    name = placement.main_address
    addresses = addresses_of(name)
    if is_own_name_on_loopback(name, addresses) and not placement.local_address:
        return []
    if placement.local_address:
        addresses.append(placement.local_address)
    return list(dict.fromkeys(addresses))


def _listen_everywhere(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG)
    return socket.create_server(("", port), backlog=_BACKLOG)
