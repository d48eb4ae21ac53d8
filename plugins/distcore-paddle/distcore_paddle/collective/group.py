"""Join and leave a collective job, and exchange small values between its ranks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import paddle
from paddle.distributed import fleet

import distcore
from distcore_paddle import rendezvous
from distcore_paddle.collective.workarounds import groups
from distcore_paddle.environment import TRAINERS, Endpoint, endpoints
from distcore_paddle.processes import collective_variables

T = TypeVar("T")
_BACKENDS = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl", "npu": "xccl"}


def join(
    environment: distcore.ClusterEnvironment, native: fleet.DistributedStrategy, device: str, seconds: float
) -> None:
    kind, _, index = device.partition(":")
    paddle.set_device(device)
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", _BACKENDS[kind])
    if index:
        os.environ[f"FLAGS_selected_{kind}s"] = index
    if environment.world_size == 1:
        for stale in (TRAINERS, "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"):
            os.environ.pop(stale, None)
    else:
        own_address = _export_endpoints(environment, seconds)
        groups.separate_gloo_stores(own_address, seconds)
    if not paddle.distributed.is_initialized():
        groups.reread_variables()
    groups.init(native, is_on_cpu=kind == "cpu")
    if _store_and_trainers:
        (_, store_port), _ = _store_and_trainers
        groups.send_store_requests_at_once(store_port)


_store_and_trainers: tuple[Endpoint, list[Endpoint]] | None = None


def _export_endpoints(environment: distcore.ClusterEnvironment, seconds: float) -> str:
    """Export Paddle's variables, and return this rank's address.

    Paddle's process group outlives a job, so the ranks exchange their endpoints only the first time.
    """
    global _store_and_trainers
    rank = environment.global_rank or 0
    if not environment.main_address or not environment.main_port:
        raise distcore.LaunchError(f"{environment.name} does not say where rank 0 is; set MASTER_ADDR and MASTER_PORT")
    route = distcore.route_to(environment.main_address)
    interface = environment.network_interface or route.interface
    if interface:
        # Left alone, gloo advertises the address of the host's own name, which may be 127.0.1.1.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not paddle.distributed.is_initialized():
        store = (route.peer, _store_port(environment.main_port))
        given = endpoints(os.environ, "PADDLE_CURRENT_ENDPOINT") if environment.name in ("paddle", "distcore") else []
        own = given[0] if given else (route.address, distcore.free_port())
        _store_and_trainers = store, rendezvous.exchange_endpoints(store, rank, environment.world_size, own, seconds)
        if rank:  # Paddle would try again only every three seconds
            rendezvous.connect(store, "rank 0", seconds).close()
    if _store_and_trainers:
        os.environ.update(collective_variables(rank, _store_and_trainers[1], _store_and_trainers[0]))
    return route.address


def _store_port(main_port: int) -> int:
    """torchrun's agent keeps its own store on the main port. Other jobs often take the ports just above it."""
    return 15000 + main_port % 14000 if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else main_port


def wait_for_slow_ranks() -> None:
    """On gloo, a barrier that has the job's collective timeout. Every rank calls it before a series of collectives."""
    if paddle.distributed.get_world_size() > 1 and paddle.distributed.get_backend().lower() == "gloo":
        groups.wait_for_slow_ranks()


def sum_over_ranks(values: Sequence[float]) -> list[float]:
    """Call ``wait_for_slow_ranks`` first, unless the ranks have just met."""
    if paddle.distributed.get_world_size() == 1:
        return list(values)
    has_float64 = paddle.get_device().startswith(("cpu", "gpu"))
    sums = paddle.Tensor(np.array(values, np.float64 if has_float64 else np.float32))
    paddle.distributed.all_reduce(sums)
    return [float(total) for total in sums.numpy()]


def all_gather(value: T) -> list[T]:
    wait_for_slow_ranks()
    values: list[T] = []
    paddle.distributed.all_gather_object(values, value)
    return values


def broadcast(value: T, source: int) -> T:
    wait_for_slow_ranks()
    carried = [value]
    paddle.distributed.broadcast_object_list(carried, source)
    return carried[0]


def leave(is_failing: bool) -> None:
    if is_failing:
        groups.release_waiting_ranks()
    else:
        all_gather(None)  # rank 0 hosts the store, and must not leave while another rank still reads it
