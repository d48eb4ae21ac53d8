"""``distcore run`` on one node: meet the others, resolve the plan for the real world, and launch."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from distcore.config import Config
from distcore.environment import ClusterEnvironment, Node
from distcore.errors import LaunchError
from distcore.hookspecs import Plugins
from distcore.launch.commands import CONFIG_FILE, commands_for, job_variables
from distcore.launch.keeper import Commands, launch
from distcore.launch.link import Link
from distcore.launch.model import Command, Script, Settings
from distcore.launch.place import Place
from distcore.launchers import DistcoreRun
from distcore.network import LOOPBACK, free_port, port_is_free, route_to
from distcore.plan import Plan
from distcore.resolve import Resolution, resolve


def run_node(
    plugins: Plugins,
    prepared: Resolution,
    report: Callable[[Resolution], Plan],
    *,
    place: Place,
    workers: int,
    environment: ClusterEnvironment,
    script: Script,
    settings: Settings,
) -> int:
    """``report`` shows a resolution's findings, and gives its plan or raises."""
    backend, node_rank, address = prepared.backend, place.node_rank or 0, place.main_address or LOOPBACK
    spare = backend.spare_ports(prepared.sections.get(backend.name), workers) if backend else 0
    job_id = place.job_id or os.urandom(6).hex()
    links: Sequence[Link] = ()
    if place.num_nodes is None or place.num_nodes == 1:
        if place.main_port and not port_is_free(place.main_port):
            raise LaunchError(
                f"port {place.main_port} is in use; choose another --main-port, or omit it for a free one"
            )
        nodes: Sequence[Node] = [Node(address=route_to(address).address, ranks=range(workers))]
    else:
        from distcore.launch.rollcall import Seat, roll_call

        if settings.max_restarts:
            raise LaunchError("--max-restarts is for one node; across nodes, let the cluster retry the job")
        assert place.main_port
        seat = Seat(
            node_rank=node_rank,
            num_nodes=place.num_nodes,
            main_address=address,
            main_port=place.main_port,
            job_id=place.job_id,
            digests=_digests(prepared.config),
            workers=workers,
            ports=tuple(free_port() for _ in range(spare)),
            timeout=settings.join_timeout,
        )
        roster = roll_call(seat, job_id)
        nodes, links, job_id = roster.nodes, roster.links, roster.job_id
        if node_rank == 0 and not _is_reachable(address, nodes[0]):
            address = nodes[0].address

    is_even = len({len(each.ranks) for each in nodes}) == 1
    resources = prepared.config.resources.replace(nodes=len(nodes), procs_per_node=workers if is_even else None)
    prepared = replace(prepared, config=prepared.config.replace(resources=resources))
    own_interface = route_to(nodes[node_rank].address).interface
    node = DistcoreRun(
        global_rank=nodes[node_rank].ranks[0],
        world_size=nodes[-1].ranks.stop,
        local_rank=0,
        local_world_size=workers,
        node_rank=node_rank,
        num_nodes=len(nodes),
        main_address=address,
        main_port=place.main_port,
        job_id=job_id,
        network_interface=own_interface or environment.network_interface,
        nodes=tuple(nodes),
    )
    plan = report(resolve(plugins, prepared, node))
    directory = _private_directory(prepared.config)

    def commands(attempt: int) -> list[Command]:
        current = replace(node, restart_count=environment.restart_count + attempt)
        if not links:
            alone = replace(nodes[0], ports=tuple(free_port() for _ in range(spare)))
            port = place.main_port if place.main_port and not attempt else free_port()
            current = replace(current, main_port=port, nodes=(alone,))
        return commands_for(backend, plan, current, script, settings, directory)

    return launch(commands, settings, directory, links)


def run_elastic(config: Config, flags: Sequence[str], script: Script, settings: Settings) -> int:
    """Hand the job to torchrun, which owns changing membership, and watch torchrun."""
    from importlib.util import find_spec

    if find_spec("torch") is None:
        raise LaunchError("elastic membership is torchrun's, and torch is not installed; install it, or fix --nodes")
    directory = _private_directory(config)
    flags = [*flags, *(["-m"] if script.is_module else []), *([] if script.is_python else ["--no-python"])]
    argv = [sys.executable, "-m", "torch.distributed.run", *flags, script.target, *script.arguments]
    command = Command(
        name="torchrun", is_worker=True, argv=argv, env=job_variables(config.env, directory), takes_stdin=True
    )
    commands: Commands = lambda attempt: [command]  # noqa: E731
    return launch(commands, replace(settings, max_restarts=0, prefix=False, preload=()), directory, ())


def _is_reachable(address: str, main: Node) -> bool:
    """Whether the main node's own idea of the main address is the one that the other nodes used."""
    import socket

    try:
        return main.address in {entry[4][0] for entry in socket.getaddrinfo(address, None)}
    except OSError:
        return False


def _digests(config: Config) -> dict[str, str]:
    import hashlib

    values = {
        name: value for name, value in config.to_dict().items() if name != "resources" and value not in ({}, None)
    }
    values["resources.accelerator"] = config.resources.accelerator  # nodes may differ in their number of workers
    encoded = {name: json.dumps(value, sort_keys=True, default=str).encode() for name, value in values.items()}
    return {name: hashlib.sha256(text).hexdigest() for name, text in encoded.items()}


def _private_directory(config: Config) -> str:
    """A folder that only this user can read, since the config in it may hold a secret."""
    try:
        directory = tempfile.mkdtemp(prefix="distcore-")
        with open(os.path.join(directory, CONFIG_FILE), "w", encoding="ascii") as file:
            file.write(config.to_json())
    except OSError as error:
        raise LaunchError(f"cannot write the job's config to a temporary folder: {error}; set TMPDIR") from None
    return directory
