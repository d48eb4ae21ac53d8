"""Work out which node of which job this launcher is, from its flags, its config and its environment."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from distcore.cluster.devices import count_devices
from distcore.cluster.environment import PRIORITY_LAUNCHER, PRIORITY_LOCAL, ClusterEnvironment, Node
from distcore.cluster.network import LOOPBACK, is_own_address, route_to
from distcore.config.job import Config
from distcore.errors import ConfigError, LaunchError
from distcore.launch.connection import Connection
from distcore.resolve.world import find_world

DEFAULT_PORT = 29500


class PlacementFlags(NamedTuple):
    """The flags that say where this node is in its job."""

    node_rank: int | None
    main_address: str | None
    main_port: int | None
    job_id: str | None
    standalone: bool
    local_addr: str | None


class Placement(NamedTuple):
    """Where this node is in its job, before it has met the others."""

    num_nodes: int
    node_rank: int
    main_address: str
    #: None lets the launcher choose a free port, which only a job on one node can do.
    main_port: int | None
    job_id: str | None
    #: This node's IP address, if the user chose one. By default it is the one that leads to the main node.
    local_address: str | None


class Roster(NamedTuple):
    """The nodes of the job, once they have met."""

    nodes: tuple[Node, ...]
    main_address: str
    job_id: str
    connections: Sequence[Connection] = ()


def find_placement(flags: PlacementFlags, config: Config, environment: ClusterEnvironment) -> Placement:
    nodes, node_rank = _node_count_and_rank(flags, config.resources.nodes, environment)
    job_id = flags.job_id or environment.job_id
    if nodes == 1:
        address = flags.main_address or LOOPBACK
        port = flags.main_port
        node_rank = node_rank or 0
    else:
        names_main_node = environment.num_nodes != 1 or "main_address" in environment.sources
        known = environment.main_address if names_main_node else None
        address = flags.main_address or known or ""
        port = flags.main_port or environment.main_port or DEFAULT_PORT
    if node_rank is None or not address:
        message = f"the job has {nodes} nodes, and nothing here says which of them this is"
        raise LaunchError(f"{message}; pass --node-rank and --main-address")
    if node_rank >= nodes:
        raise LaunchError(f"--node-rank {node_rank} is outside a job of {nodes} node(s), counted from 0; pass --nodes")
    return Placement(
        num_nodes=nodes,
        node_rank=node_rank,
        main_address=address.strip("[]"),
        main_port=port,
        job_id=job_id,
        local_address=_own_address(flags.local_addr) if flags.local_addr else None,
    )


def _own_address(host: str) -> str:
    address = route_to(host).peer
    if not is_own_address(address):
        raise LaunchError(f"--local-addr {host} is not an address of this node; correct it, or leave it out")
    return address


def _node_count_and_rank(
    flags: PlacementFlags, asked: int | None, environment: ClusterEnvironment
) -> tuple[int, int | None]:
    """Return the number of nodes and this node's index. Flags override a cluster, but not a rank launcher."""
    is_task = environment.creates_processes_externally
    uses_first_node_only = asked == 1 and not is_task and not environment.node_rank
    is_placed_by_flags = flags.standalone or flags.node_rank is not None or uses_first_node_only
    refusal = environment.launch_refusal()
    if refusal and (not is_placed_by_flags or environment.priority >= PRIORITY_LAUNCHER):
        raise LaunchError(refusal)
    if flags.standalone and (asked or 1) > 1:
        raise LaunchError(f"--standalone means one node, but nodes is {asked}; drop one of them")
    if is_placed_by_flags or environment.priority == PRIORITY_LOCAL:
        return 1 if flags.standalone else asked or environment.num_nodes or 1, flags.node_rank
    nodes = environment.world_size if is_task else environment.num_nodes or asked or 1
    if asked not in (None, nodes):
        raise LaunchError(
            f"the config asks for {asked} node(s), but {environment.name} gives {nodes}; "
            "make them agree, or remove resources.nodes"
        )
    return nodes, environment.global_rank if is_task else environment.node_rank


def count_workers(config: Config, nodes: int, wanted: str | int | None, environment: ClusterEnvironment) -> int:
    """This node's workers: ``wanted`` devices, else what the config implies, else what the pod or host expects."""
    accelerator = config.resources.accelerator
    environ = {**os.environ, **config.env}
    workers = config.resources.procs_per_node
    if workers is None and wanted is None:
        try:
            world, source, _ = find_world(config.replace(resources=config.resources.replace(nodes=nodes)), None)
        except ConfigError:
            return 1  # resolving the plan reports this, along with any other mistake
        workers = world // nodes
        wanted = environment.procs_per_node if source == "smallest" else None
    if isinstance(wanted, str):
        kind = accelerator if wanted == "auto" else wanted
        workers = count_devices(kind, environ)
        if not workers:
            raise LaunchError(f"found no {kind} device to start a process for; give -n a number")
    else:
        workers = wanted or workers
    assert workers is not None
    devices = None if accelerator in ("auto", "cpu") else count_devices(accelerator, environ)
    if devices is not None and devices < workers:
        fix = "lower -n" if devices else "use --accelerator cpu"
        raise LaunchError(f"{workers} process(es) need one {accelerator} each, but this node shows {devices}; {fix}")
    return workers
