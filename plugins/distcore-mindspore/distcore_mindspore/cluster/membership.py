"""Join MindSpore's cluster, which consists of the workers and a scheduler through which they find each other."""

from __future__ import annotations

import ipaddress
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import NoReturn

import distcore
from distcore_mindspore.cluster import scheduler
from distcore_mindspore.cluster.msrun import SIMULATION, Msrun

# MindSpore's default fails a CPU collective when one rank is half a minute late, as it is when it saves or evaluates.
_WORKER_DEFAULTS = {"MS_CPU_COMM_OP_TIMEOUT": "1800"}
# Above the ports of MindSpore's workers, and below those that distcore and the kernel hand out.
_DERIVED_PORTS = range(12300, 15000)
# A process stays in the cluster until it exits, so these outlast any one strategy.
_own_scheduler: scheduler.SchedulerProcess | None = None
_watch: scheduler.SchedulerWatch | None = None


def processes(plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterator[distcore.Process]:
    """This node's share of the job under ``distcore run``."""
    main = environment.nodes[0]
    node = environment.nodes[environment.node_rank or 0]
    given = {**os.environ, **plan.env, **timeout_variables(plan.collective_timeout)}
    shared = _cluster_variables(plan.world_size, main.address, _chosen_port(given) or main.ports[0])
    if not environment.node_rank:
        yield distcore.Process(
            rank=0, role="scheduler", command=scheduler.COMMAND, env=shared | scheduler.variables(given)
        )
    defaults = {name: given.get(name, value) for name, value in _defaults(node.address).items()}
    for device, rank in enumerate(node.ranks):
        yield distcore.Process(rank=rank, env=shared | defaults | _worker_variables(rank, device))


def timeout_variables(seconds: float | None) -> dict[str, str]:
    """``collective_timeout`` for the CPU's collectives, and for Ascend's."""
    names = () if seconds is None else ("MS_CPU_COMM_OP_TIMEOUT", "HCCL_EXEC_TIMEOUT")
    return dict.fromkeys(names, str(math.ceil(seconds or 0)))


def join(environment: distcore.ClusterEnvironment, timeout: float) -> int:
    """Join the cluster, unless this process is in it already, and return the rank that MindSpore has for it."""
    from mindspore import communication

    if not communication.GlobalComm.INITED:
        if not os.environ.get(SIMULATION):
            _connect_to_scheduler(environment, timeout)
        try:
            communication.init()
        except RuntimeError as error:
            leave(0)
            cause = re.split(r"\.\s|\n", str(error).strip())[0]
            raise distcore.LaunchError(
                f"MindSpore could not join the job: {cause} "
                f"(the limit for all {environment.world_size} ranks to arrive is {timeout:g} s: DISTCORE_JOIN_TIMEOUT)"
            ) from error
    size = communication.get_group_size()
    if size != environment.world_size:
        raise distcore.LaunchError(
            f"this process is in a MindSpore cluster of {size}, but {environment.name} gives it a world of "
            f"{environment.world_size}; leave communication.init() to setup()"
        )
    if _watch is not None:
        _watch.is_enabled = True
    return int(communication.get_rank())


def leave(exit_timeout: float) -> None:
    """Set how long rank 0 keeps the scheduler alive for the other ranks when it exits.

    The process stays in the cluster until it exits: after ``communication.release()`` it could not join again.
    """
    if _own_scheduler is not None:
        _own_scheduler.exit_timeout = exit_timeout
    if _watch is not None:
        _watch.is_enabled = False


def serve() -> NoReturn:
    """Be the scheduler until the workers have left."""
    scheduler.serve()
    sys.exit(0)


def _connect_to_scheduler(environment: distcore.ClusterEnvironment, timeout: float) -> None:
    """Export MindSpore's variables, and start the scheduler where the launcher has not."""
    global _own_scheduler, _watch
    # Where distcore run did not know the backend, it has exported none of MindSpore's variables.
    launcher = Msrun.detect(os.environ) if environment.name == "distcore" else environment
    msrun = launcher if isinstance(launcher, Msrun) else None
    if msrun and msrun.main_address and msrun.main_port:
        host = msrun.main_address
        port = msrun.main_port
    else:
        host, port = _choose_address(environment)
        os.environ.update(_worker_variables(environment.global_rank or 0, environment.device_index or 0))
    route = distcore.route_to(host)
    os.environ.update(_cluster_variables(environment.world_size, route.peer, port))
    for name, value in {**_defaults(route.address), "MS_TOPO_TIMEOUT": str(math.ceil(timeout))}.items():
        os.environ.setdefault(name, value)
    if not msrun and environment.global_rank == 0 and _own_scheduler is None:
        _own_scheduler = scheduler.SchedulerProcess(route.peer, port)
    connection = scheduler.wait_for(route.peer, port, timeout, _own_scheduler)
    if msrun:  # a launcher that starts a scheduler also stops the job when a rank fails
        connection.close()
    else:
        _watch = scheduler.SchedulerWatch(connection)


def _choose_address(environment: distcore.ClusterEnvironment) -> tuple[str, int]:
    """The address of the scheduler that rank 0 starts. Every rank works out the same one by itself."""
    port = _chosen_port(dict(os.environ))
    if environment.world_size == 1:
        return "127.0.0.1", port or distcore.free_port()
    if port is None:
        port = environment.main_port
        if port and environment.name == "torchrun":  # whose agent holds the main port
            port = _DERIVED_PORTS[port % len(_DERIVED_PORTS)]
    if environment.main_address is None or port is None:
        raise distcore.LaunchError(
            f"{environment.name} does not say where rank 0 is; export MASTER_ADDR and MASTER_PORT for every rank"
        )
    return environment.main_address, port


def _chosen_port(environ: dict[str, str]) -> int | None:
    """The port that the user has chosen for the scheduler."""
    port = distcore.Variables(environ).integer("port", "MS_SCHED_PORT", minimum=1)
    if port is not None and port > 65535:
        raise distcore.DetectionError(f"MS_SCHED_PORT={port} must be a port from 1 to 65535")
    return port


def _cluster_variables(world_size: int, address: str, port: int) -> dict[str, str]:
    host = str(ipaddress.ip_address(address))  # given a name, MindSpore logs an error and then waits for ever
    return {
        "MS_WORKER_NUM": str(world_size),
        "RANK_SIZE": str(world_size),
        "MS_SCHED_HOST": host,
        "MS_SCHED_PORT": str(port),
    }


def _worker_variables(rank: int, device: int) -> dict[str, str]:
    return {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank), "RANK_ID": str(rank), "DEVICE_ID": str(device)}


def _defaults(own_address: str) -> dict[str, str]:
    """By default, a worker listens on the host's first interface, which its peers may have no route to."""
    return {**_WORKER_DEFAULTS, "MS_WORKER_IP": own_address}
