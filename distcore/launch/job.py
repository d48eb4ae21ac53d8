"""``distcore run`` on one node: meet the others, resolve the plan for the real world, and launch."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from distcore.cluster.builtin import DistcoreRun
from distcore.cluster.environment import ClusterEnvironment, Node
from distcore.cluster.network import free_port, port_is_free, route_to
from distcore.config.job import Config
from distcore.errors import LaunchError
from distcore.interfaces.hookspecs import Plugins
from distcore.launch.model import Command, Roster, Script, Settings, new_job_id
from distcore.launch.nodes.place import Place
from distcore.launch.process.commands import CONFIG_FILE, commands_for, job_variables
from distcore.launch.process.keeper import launch
from distcore.plan.resolved import Plan
from distcore.resolve.planning import Resolution, resolve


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
    backend = prepared.backend
    spare = backend.spare_ports(prepared.sections.get(backend.name), workers) if backend else 0
    roster = _alone(place, workers) if place.num_nodes == 1 else _meet(place, workers, spare, prepared.config, settings)
    nodes, own = roster.nodes, roster.nodes[place.node_rank]
    is_even = len({len(each.ranks) for each in nodes}) == 1
    resources = prepared.config.resources.replace(nodes=len(nodes), procs_per_node=workers if is_even else None)
    prepared = replace(prepared, config=prepared.config.replace(resources=resources))
    node = DistcoreRun(
        global_rank=own.ranks[0],
        world_size=nodes[-1].ranks.stop,
        local_rank=0,
        local_world_size=workers,
        node_rank=place.node_rank,
        num_nodes=len(nodes),
        main_address=roster.main_address,
        main_port=place.main_port,
        job_id=roster.job_id,
        network_interface=route_to(own.address).interface or environment.network_interface,
        nodes=nodes,
    )
    plan = report(resolve(plugins, prepared, node))
    directory = _private_directory(prepared.config)

    def commands(attempt: int) -> list[Command]:
        current = replace(node, restart_count=environment.restart_count + attempt)
        if len(nodes) == 1:
            alone = replace(own, ports=tuple(free_port() for _ in range(spare)))
            port = place.main_port if place.main_port and not attempt else free_port()
            current = replace(current, main_port=port, nodes=(alone,))
        return commands_for(backend, plan, current, script, settings, directory)

    return launch(commands, settings, directory, roster.links)


def _alone(place: Place, workers: int) -> Roster:
    if place.main_port and not port_is_free(place.main_port):
        raise LaunchError(f"port {place.main_port} is in use; choose another --main-port, or omit it for a free one")
    node = Node(address=route_to(place.main_address).address, ranks=range(workers))
    return Roster(nodes=(node,), main_address=place.main_address, job_id=place.job_id or new_job_id())


def _meet(place: Place, workers: int, spare: int, config: Config, settings: Settings) -> Roster:
    from distcore.launch.nodes.rollcall import Seat, roll_call

    if settings.max_restarts:
        raise LaunchError("--max-restarts is for one node; across nodes, let the cluster retry the job")
    ports = tuple(free_port() for _ in range(spare))
    return roll_call(Seat(place=place, config=config, workers=workers, ports=ports, timeout=settings.join_timeout))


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
    return launch(lambda attempt: [command], replace(settings, max_restarts=0, prefix=False, preload=()), directory, ())


def _private_directory(config: Config) -> str:
    """A folder that only this user can read, since the config in it may hold a secret."""
    try:
        directory = tempfile.mkdtemp(prefix="distcore-")
        with open(os.path.join(directory, CONFIG_FILE), "w", encoding="ascii") as file:
            file.write(config.to_json())
    except OSError as error:
        raise LaunchError(f"cannot write the job's config to a temporary folder: {error}; set TMPDIR") from None
    return directory
