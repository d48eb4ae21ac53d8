"""Joining a parameter-server job on Paddle 3.0, with a gloo group for the trainers that is made here.

fleet's own group waits for an hour, ignores GLOO_SOCKET_IFNAME, holds up server 0 for five seconds or more, and writes
a log into the working folder. It also gathers only single numbers.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import pickle
import time
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import Any, TypeVar

import numpy as np
from paddle.base import core
from paddle.distributed import fleet

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.environment import Endpoint, endpoints
from distcore_paddle.parameter_server.runtime import has_model
from distcore_paddle.workarounds import replace, require

T = TypeVar("T")
_RENDEZVOUS = "PADDLE_GLOO_HTTP_ENDPOINT"
_ARRIVAL = "/distcore/arrived/"
_DEFAULT_COLLECTIVE_TIMEOUT = 9_999_999  # Paddle's own: a trainer waits for the others for as long as they train


class _Store(TCPServer):
    """Where gloo's ranks put their addresses, each under its rank. A rank deletes its key when it is connected."""

    allow_reuse_address = True
    request_queue_size = 1024
    timeout = 1

    def __init__(self, endpoint: Endpoint, trainers: int) -> None:
        super().__init__(rendezvous.listening_address(endpoint), _Request)
        self.values: dict[str, bytes] = {}
        self.connected: set[str] = set()
        self.absent = {f"{_ARRIVAL}{rank}": rank for rank in range(trainers)}


class _Request(BaseHTTPRequestHandler):
    server: _Store
    timeout = 5

    def do_GET(self) -> None:
        value = self.server.values.get(self.path)
        if self.path.startswith(_ARRIVAL):
            self.server.absent.pop(self.path, None)
            value = json.dumps(list(self.server.absent.values())).encode()
        self._answer(404 if value is None else 200, value or b"")

    def do_PUT(self) -> None:
        self.server.values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(200)

    def do_DELETE(self) -> None:
        self.server.connected.add(self.path)
        self._answer(200)

    def _answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def _serve_store(endpoint: Endpoint, trainers: int, seconds: float) -> None:
    """Serve gloo's rendezvous until every trainer has connected.

    This cannot be left to a thread, since a running server holds the GIL.
    """
    try:
        store = _Store(endpoint, trainers)
    except OSError as error:
        message = f"server 0 cannot listen on port {endpoint[1]}: {error.strerror}; change {_RENDEZVOUS}"
        raise distcore.LaunchError(message) from None
    deadline = time.monotonic() + seconds
    with store:
        while len(store.connected) < trainers:
            if time.monotonic() > deadline:
                raise distcore.LaunchError(
                    rendezvous.not_joined_message([*store.absent.values()] or range(trainers), seconds)
                )
            store.handle_request()


def _wait_for_trainers(store: Endpoint, rank: int | None, seconds: float) -> None:
    """Wait until every trainer has reached the store.

    gloo itself would poll for ever. The port may still be held by the store of an earlier ``fleet.init()``.
    """
    deadline = time.monotonic() + seconds
    absent = None
    while absent != []:
        if time.monotonic() > deadline:
            raise distcore.LaunchError(
                rendezvous.not_joined_message(absent, seconds)
                if absent
                else rendezvous.not_listening_message("server 0", store, seconds)
            )
        time.sleep(0.05)
        connection = HTTPConnection(*store, timeout=_Request.timeout)
        with contextlib.suppress(OSError, HTTPException, ValueError), contextlib.closing(connection):
            connection.request("GET", f"{_ARRIVAL}{rank}")
            absent = json.load(connection.getresponse())


class Roles(fleet.PaddleCloudRoleMaker):
    """fleet's reading of the variables, with a gloo group for the trainers that ``make_group`` makes."""

    def _gloo_init(self) -> None:
        pass

    def make_group(
        self,
        environment: distcore.ClusterEnvironment,
        store: Endpoint,
        seconds: float,
        collective_timeout: float | None,
    ) -> None:
        _wait_for_trainers(store, environment.global_rank, seconds)
        group = core.Gloo()
        group.set_rank(environment.global_rank or 0)
        group.set_size(environment.world_size)
        group.set_prefix("")
        # Left alone, gloo advertises the address of the host's own name, which may be 127.0.1.1.
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or environment.network_interface
        group.set_iface(interface or distcore.route_to(store[0]).interface or "")
        group.set_timeout_seconds(max(round(seconds), 1), math.ceil(collective_timeout or _DEFAULT_COLLECTIVE_TIMEOUT))
        group.set_http_store(*store, "worker")
        group.init()
        group.barrier()  # so that nobody goes on while the store is still needed
        replace(self._gloo, "_worker_comm", group)
        replace(self._gloo, "_is_initialized", True)

    def all_gather(self, value: T) -> list[T]:
        """Every trainer's value.

        This gloo can gather only single numbers, so each trainer fills its own slice of an array that is summed.
        """
        group: Any = self._gloo._worker_comm
        data = pickle.dumps(value)
        words = np.frombuffer(data + bytes(-len(data) % 8), np.uint64)
        ends = np.cumsum(group.all_gather(len(words)))
        parts = np.zeros(ends[-1], np.uint64)
        end = ends[self._worker_index()]
        parts[end - len(words) : end] = words
        total = np.array(group.all_reduce(parts.tolist(), "sum"), np.uint64)
        return [pickle.loads(part.tobytes()) for part in np.split(total, ends[:-1])]


def join(environment: distcore.ClusterEnvironment, seconds: float, collective_timeout: float | None) -> Roles:
    if has_model():
        raise distcore.LaunchError("Paddle can run only one parameter-server job in a process; start another job")
    stores = endpoints(os.environ, _RENDEZVOUS)
    if not stores and environment.world_size > 1:
        raise distcore.LaunchError(
            f"the trainers have no rendezvous address; set {_RENDEZVOUS} to a free port of server 0"
        )
    require(fleet.PaddleCloudRoleMaker, "_gloo_init")  # which Roles overrides
    roles = Roles(is_collective=False)
    fleet.init(roles)
    if stores and environment.role == "server" and environment.role_rank == 0:
        _serve_store(stores[0], environment.world_size, seconds)
    elif stores and environment.role == "worker":
        roles.make_group(environment, stores[0], seconds, collective_timeout)
    return roles
