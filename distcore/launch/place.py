"""Which node of which job this launcher is, from its flags, its config and its environment."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from distcore.config import Config
from distcore.environment import ClusterEnvironment
from distcore.errors import ConfigError, LaunchError
from distcore.launch.devices import count_devices
from distcore.network import LOOPBACK
from distcore.world import find_world

DEFAULT_PORT = 29500


@dataclass(frozen=True, kw_only=True)
class Place:
    """As flags give it, where None means not given; or complete."""

    num_nodes: int | None = None
    node_rank: int | None = None
    main_address: str | None = None
    main_port: int | None = None
    job_id: str | None = None
    standalone: bool = False


def find_place(flags: Place, config: Config, environment: ClusterEnvironment) -> Place:
    nodes = 1 if flags.standalone else config.resources.nodes or environment.num_nodes or 1
    if flags.standalone and (config.resources.nodes or 1) > 1:
        raise LaunchError(f"--standalone means one node, but nodes is {config.resources.nodes}; drop one of them")
    is_placed = flags.standalone or flags.node_rank is not None
    is_one_of_an_allocation = config.resources.nodes == 1 and not environment.creates_processes_externally
    if not (is_placed or is_one_of_an_allocation) and (refusal := environment.launch_refusal()):
        raise LaunchError(refusal)
    if not is_placed and (environment.num_nodes or 1) not in (1, nodes) and (nodes > 1 or environment.node_rank):
        raise LaunchError(
            f"the config asks for {nodes} node(s), but {environment.name} gives {environment.num_nodes}; "
            "make them agree, or remove resources.nodes"
        )
    job_id = flags.job_id or environment.job_id
    if environment.creates_processes_externally and environment.local_world_size == 1 and not is_placed:
        nodes, flags = (
            config.resources.nodes or environment.world_size,
            replace(flags, node_rank=environment.global_rank),
        )
    if nodes == 1:
        if flags.node_rank:
            raise LaunchError(f"this is node {flags.node_rank}, but the job has one node; pass --nodes")
        address = flags.main_address or LOOPBACK
        return Place(num_nodes=1, node_rank=0, main_address=address, main_port=flags.main_port, job_id=job_id)
    is_known = environment.num_nodes == nodes or environment.world_size == nodes
    node_rank = flags.node_rank if flags.node_rank is not None or not is_known else environment.node_rank
    has_address = is_known or "main_address" in environment.sources
    main_address = flags.main_address or (environment.main_address if has_address else None)
    if node_rank is None or main_address is None:
        missing = " and ".join(
            flag for flag, value in (("--node-rank", node_rank), ("--main-address", main_address)) if value is None
        )
        raise LaunchError(f"the job has {nodes} nodes, and nothing here says where this one stands; pass {missing}")
    if node_rank >= nodes:
        raise LaunchError(f"--node-rank {node_rank} is outside a job of {nodes} nodes, which count from 0")
    port = flags.main_port or environment.main_port or DEFAULT_PORT
    return Place(
        num_nodes=nodes, node_rank=node_rank, main_address=main_address.strip("[]"), main_port=port, job_id=job_id
    )


def count_workers(config: Config, nodes: int, wanted: str | int | None, environment: ClusterEnvironment) -> int:
    """This node's workers: ``wanted`` devices, else what the config implies, else what the place expects."""
    accelerator, environ = config.resources.accelerator, {**os.environ, **config.env}
    workers = config.resources.procs_per_node
    if workers is None and wanted is None:
        try:
            world, source, _ = find_world(config.replace(resources=config.resources.replace(nodes=nodes)), None)
        except ConfigError:
            return 1  # resolving the plan reports it, with the rest
        workers = world // nodes
        wanted = environment.procs_per_node if source == "smallest" else None
    if isinstance(wanted, str):
        kind = accelerator if wanted == "auto" else wanted
        if not (workers := count_devices(kind, environ)):
            raise LaunchError(f"found no {kind} device to start a process for; give -n a number")
    else:
        workers = wanted or workers
    assert workers is not None
    devices = None if accelerator in ("auto", "cpu") else count_devices(accelerator, environ)
    if devices is not None and devices < workers:
        fix = "lower -n" if devices else "use --accelerator cpu"
        raise LaunchError(f"{workers} process(es) need one {accelerator} each, but this node shows {devices}; {fix}")
    return workers
