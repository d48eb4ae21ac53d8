"""Which node of which job this launcher is, from its flags, its config and its environment."""

from __future__ import annotations

import os
from dataclasses import dataclass

from distcore.cluster.devices import count_devices
from distcore.cluster.environment import PRIORITY_LAUNCHER, PRIORITY_LOCAL, ClusterEnvironment
from distcore.cluster.network import LOOPBACK
from distcore.config.job import Config
from distcore.errors import ConfigError, LaunchError
from distcore.plan.sizing import find_world

DEFAULT_PORT = 29500


@dataclass(frozen=True, kw_only=True)
class PlaceFlags:
    node_rank: int | None
    main_address: str | None
    main_port: int | None
    job_id: str | None
    standalone: bool


@dataclass(frozen=True, kw_only=True)
class Place:
    num_nodes: int
    node_rank: int
    main_address: str
    #: None, for one node, leaves the choice to the launcher.
    main_port: int | None
    job_id: str | None


def find_place(flags: PlaceFlags, config: Config, environment: ClusterEnvironment) -> Place:
    nodes, node_rank = _position(flags, config.resources.nodes, environment)
    job_id = flags.job_id or environment.job_id
    if nodes == 1:
        address, port, node_rank = flags.main_address or LOOPBACK, flags.main_port, node_rank or 0
    else:
        is_shared = environment.num_nodes != 1 or "main_address" in environment.sources  # not a lone host's loopback
        known = environment.main_address if is_shared else None
        address, port = flags.main_address or known or "", flags.main_port or environment.main_port or DEFAULT_PORT
    if node_rank is None or not address:
        message = f"the job has {nodes} nodes, and nothing here says where this one stands"
        raise LaunchError(f"{message}; pass --node-rank and --main-address")
    if node_rank >= nodes:
        raise LaunchError(f"--node-rank {node_rank} is outside a job of {nodes} node(s), counted from 0; pass --nodes")
    return Place(num_nodes=nodes, node_rank=node_rank, main_address=address.strip("[]"), main_port=port, job_id=job_id)


def _position(flags: PlaceFlags, asked: int | None, environment: ClusterEnvironment) -> tuple[int, int | None]:
    """The number of nodes, and this one's index. Flags that give the index overrule a cluster, but not a launcher."""
    is_task = environment.creates_processes_externally
    uses_first_node_only = asked == 1 and not is_task and not environment.node_rank
    is_placed = flags.standalone or flags.node_rank is not None or uses_first_node_only
    if (not is_placed or environment.priority >= PRIORITY_LAUNCHER) and (refusal := environment.launch_refusal()):
        raise LaunchError(refusal)
    if flags.standalone and (asked or 1) > 1:
        raise LaunchError(f"--standalone means one node, but nodes is {asked}; drop one of them")
    if is_placed or environment.priority == PRIORITY_LOCAL:
        return 1 if flags.standalone else asked or environment.num_nodes or 1, flags.node_rank
    nodes = environment.world_size if is_task else environment.num_nodes or asked or 1
    if asked not in (None, nodes):
        raise LaunchError(
            f"the config asks for {asked} node(s), but {environment.name} gives {nodes}; "
            "make them agree, or remove resources.nodes"
        )
    return nodes, environment.global_rank if is_task else environment.node_rank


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
