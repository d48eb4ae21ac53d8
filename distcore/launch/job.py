"""``distcore run`` on one node: meet the other nodes, resolve the plan for the job's real size, and launch."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from distcore.cluster.builtin import DistcoreRun
from distcore.cluster.environment import ClusterEnvironment, Node
from distcore.cluster.network import free_port, port_is_free, route_to
from distcore.config.job import Config
from distcore.errors import LaunchError
from distcore.interfaces.plugins import Plugins
from distcore.interfaces.strategy import Strategy
from distcore.launch.early_stop import EarlyStop, StoppedBeforeStart
from distcore.launch.model import Attempt, Command, NodeJob, Script, Settings, new_job_id, signal_name
from distcore.launch.nodes.placement import Placement, Roster
from distcore.launch.parent import launch
from distcore.launch.process.commands import CONFIG_FILE, commands_for, job_variables
from distcore.launch.process.spawn import allow_open_files
from distcore.plan.resolved import Plan
from distcore.resolve.planning import Resolution, resolve


def run_node(
    plugins: Plugins,
    prepared: Resolution,
    report: Callable[[Resolution], Plan],
    *,
    placement: Placement,
    workers: int,
    environment: ClusterEnvironment,
    script: Script,
    settings: Settings,
    early_stop: EarlyStop,
) -> int:
    """``report`` shows a resolution's findings, and then returns its plan or raises."""
    backend = prepared.backend
    allow_open_files(0)
    if backend or settings.stopped_code:  # the script is then expected to call should_stop()
        early_stop.trap(signal.SIGTERM)
    spare_ports = tuple(free_port() for _ in range(_count_spare_ports(prepared, workers)))
    try:
        if placement.num_nodes == 1:
            roster = _single_node_roster(placement, workers, spare_ports)
        else:
            roster = _meet_other_nodes(placement, workers, spare_ports, prepared.config, script, settings, early_stop)
    except (StoppedBeforeStart, LaunchError):
        if not early_stop.signals:
            raise
        return _stopped_before_start(early_stop.signals, settings)
    nodes = roster.nodes
    own = roster.nodes[placement.node_rank]
    world_size = nodes[-1].ranks.stop
    if not world_size:
        raise LaunchError("every node has -n 0, so the job has no worker; give at least one node a worker")
    rank_0_node = next(member for member in nodes if member.ranks)
    is_even = len({len(member.ranks) for member in nodes}) == 1
    resources = prepared.config.resources.replace(nodes=len(nodes), procs_per_node=workers if is_even else None)
    prepared = replace(prepared, config=prepared.config.replace(resources=resources))
    node = DistcoreRun(
        global_rank=own.ranks[0] if workers else 0,
        world_size=world_size,
        local_rank=0,
        local_world_size=workers or None,
        node_rank=placement.node_rank,
        num_nodes=len(nodes),
        main_address=roster.main_address if rank_0_node is nodes[0] else rank_0_node.address,
        main_port=placement.main_port,
        job_id=roster.job_id,
        network_interface=route_to(own.address).interface or environment.network_interface,
        nodes=nodes,
    )
    plan = report(resolve(plugins, prepared, node))
    directory = _private_directory(prepared.config)

    def commands(attempt: Attempt) -> list[Command]:
        current = replace(
            node,
            restart_count=environment.restart_count + attempt.number,
            main_port=attempt.main_port,
            nodes=tuple(
                replace(member, ports=tuple(ports)) for member, ports in zip(nodes, attempt.spare_ports, strict=True)
            ),
        )
        return commands_for(backend, plan, current, script, settings, directory)

    job = NodeJob(
        commands=commands,
        settings=settings,
        directory=directory,
        first_attempt=Attempt(
            main_port=placement.main_port or free_port(), spare_ports=[member.ports for member in nodes]
        ),
        node_rank=placement.node_rank,
        connections=roster.connections,
    )
    return launch(job, early_stop)


def _count_spare_ports(prepared: Resolution, workers: int) -> int:
    """Reading the options imports pydantic, which is slow, so skip it unless the backend overrides the method."""
    backend = prepared.backend
    if backend is None or next(cls for cls in backend.__mro__ if "spare_ports" in vars(cls)) is Strategy:
        return 0
    return backend.spare_ports(prepared.sections.get(backend.name), workers)


def _single_node_roster(placement: Placement, workers: int, spare_ports: tuple[int, ...]) -> Roster:
    if placement.main_port and not port_is_free(placement.main_port):
        raise LaunchError(
            f"port {placement.main_port} is in use; choose another --main-port, or omit it for a free one"
        )
    address = placement.local_address or route_to(placement.main_address).address
    node = Node(address=address, ranks=range(workers), ports=spare_ports)
    return Roster(nodes=(node,), main_address=placement.main_address, job_id=placement.job_id or new_job_id())


def _meet_other_nodes(
    placement: Placement,
    workers: int,
    ports: tuple[int, ...],
    config: Config,
    script: Script,
    settings: Settings,
    early_stop: EarlyStop,
) -> Roster:
    from distcore.launch.nodes.rendezvous import JoinRequest, join_main_node
    from distcore.launch.nodes.rendezvous_server import RendezvousServer

    request = JoinRequest(
        placement=placement, config=config, script=script, settings=settings, workers=workers, ports=ports
    )
    if placement.node_rank == 0:
        return RendezvousServer(request).run(early_stop)
    return join_main_node(request, early_stop)


def _stopped_before_start(signals: Sequence[int], settings: Settings) -> int:
    print(f"distcore: stopped by {signal_name(signals[0])} before every node had joined; no rank ran", file=sys.stderr)
    if settings.stopped_code:
        return settings.stopped_code
    return 128 + signal.SIGTERM if signal.SIGTERM in signals else 0


def run_with_torchrun(
    config: Config, flags: Sequence[str], script: Script, settings: Settings, early_stop: EarlyStop
) -> int:
    """Hand the job to torchrun, which handles nodes that come and go, and watch torchrun."""
    from importlib.util import find_spec

    if find_spec("torch") is None:
        raise LaunchError(
            "elastic jobs and --numa-binding need torchrun, and torch is not installed; install it, or fix --nodes"
        )
    if settings.hang_timeout:
        raise LaunchError("--hang-timeout cannot watch ranks that torchrun starts; remove it, or give a fixed --nodes")
    if early_stop.signals:
        return _stopped_before_start(early_stop.signals, settings)
    directory = _private_directory(config)
    if script.is_module:
        flags = [*flags, "-m"]
    if not script.is_python:
        flags = [*flags, "--no-python"]
    argv = [sys.executable, "-m", "torch.distributed.run", *flags, script.target, *script.arguments]
    command = Command(
        name="torchrun", is_worker=True, argv=argv, env=job_variables(config.env, directory), takes_stdin=True
    )
    settings = settings._replace(max_restarts=0, prefix=False, preload=())
    return launch(NodeJob(commands=lambda attempt: [command], settings=settings, directory=directory), early_stop)


def _private_directory(config: Config) -> str:
    """Create a folder that only this user can read, since the config in it may hold a secret."""
    try:
        directory = os.path.abspath(tempfile.mkdtemp(prefix="distcore-"))
        with open(os.path.join(directory, CONFIG_FILE), "w", encoding="ascii") as file:
            file.write(config.to_json())
    except OSError as error:
        raise LaunchError(f"cannot write the job's config to a temporary folder: {error}; set TMPDIR") from None
    return directory
