"""The processes that ``distcore run`` starts on one node, with the variables of Paddle's own launcher."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import distcore
from distcore_paddle.environment import HETER_WORKERS, SERVERS, TRAINERS, Endpoint
from distcore_paddle.parameter_server.settings import shared_variables

if TYPE_CHECKING:
    from distcore_paddle.options import PaddleOptions, PaddlePlan

_ACCELERATED_BUILDS = {"paddlepaddle-gpu": "gpu", "paddlepaddle-xpu": "xpu", "paddle-custom-npu": "npu"}


def endpoint_list(endpoints: Sequence[Endpoint]) -> str:
    for host, _ in endpoints:
        if ":" in host:
            raise distcore.LaunchError(f"Paddle cannot use the IPv6 address {host}; give an IPv4 main address")
    return ",".join(f"{host}:{port}" for host, port in endpoints)


def collective_variables(rank: int, trainers: Sequence[Endpoint], store: Endpoint) -> dict[str, str]:
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(len(trainers)),
        "PADDLE_CURRENT_ENDPOINT": endpoint_list([trainers[rank]]),
        TRAINERS: endpoint_list(trainers),
        "PADDLE_MASTER": endpoint_list([store]),
    }


def count_ports(options: PaddleOptions | None, workers: int) -> int:
    """One for each trainer, for every server and heter worker that may run on this node, and for gloo's rendezvous."""
    return workers + (getattr(options, "servers", None) or 1) + (getattr(options, "heter_workers", None) or 1) + 1


class _Ports:
    """Hands out the nodes' spare ports. Every node asks in the same order, and so gets the same answers."""

    def __init__(self, nodes: Sequence[distcore.Node]) -> None:
        self._nodes = nodes
        self._spare = [iter(node.ports) for node in nodes]

    def take(self, node_ranks: Sequence[int]) -> list[Endpoint]:
        return [(self._nodes[node_rank].address, next(self._spare[node_rank])) for node_rank in node_ranks]

    def take_for_trainers(self) -> list[Endpoint]:
        return self.take([index for index, node in enumerate(self._nodes) for _ in node.ranks])


def collective_processes(plan: PaddlePlan, environment: distcore.ClusterEnvironment) -> Iterator[distcore.Process]:
    nodes = environment.nodes
    ranks = environment.nodes[environment.node_rank or 0].ranks
    trainers = _Ports(nodes).take_for_trainers()
    store = (trainers[0][0], environment.main_port or trainers[0][1])
    kind = _likely_device(plan)
    for index, rank in enumerate(ranks):
        device = {"PADDLE_DISTRI_BACKEND": "gloo"} if kind == "cpu" else {f"FLAGS_selected_{kind}s": str(index)}
        local = {"PADDLE_RANK_IN_NODE": index, "PADDLE_LOCAL_RANK": index, "PADDLE_LOCAL_SIZE": len(ranks)}
        variables = collective_variables(rank, trainers, store) | {name: str(value) for name, value in local.items()}
        yield distcore.Process(rank=rank, env=variables | _unless_configured(plan, device))


def server_mode_processes(plan: PaddlePlan, environment: distcore.ClusterEnvironment) -> Iterator[distcore.Process]:
    """This node's servers, heter workers and trainers.

    Servers go round-robin to the nodes that have no workers, or else to all nodes. Heter workers go to the rest.
    """
    nodes = environment.nodes
    here = environment.node_rank or 0
    options = plan.options
    with_workers = [index for index, node in enumerate(nodes) if node.ranks]
    for_servers = [index for index, node in enumerate(nodes) if not node.ranks] or with_workers
    server_nodes = [for_servers[number % len(for_servers)] for number in range(options.servers or len(for_servers))]
    heter_count = (options.heter_workers or len(with_workers)) if plan.strategy == "heter" else 0
    heter_nodes = [with_workers[number % len(with_workers)] for number in range(heter_count)]
    ports = _Ports(nodes)
    trainers = ports.take_for_trainers()
    servers = ports.take(server_nodes)
    heter_workers = ports.take(heter_nodes)
    shared = {
        SERVERS: endpoint_list(servers),
        TRAINERS: endpoint_list(trainers),
        "PADDLE_TRAINERS_NUM": str(len(trainers)),
        # Without gloo nothing waits for trainer 0's first weights, and the others silently start from zeros.
        "PADDLE_WITH_GLOO": "1",
        "PADDLE_GLOO_RENDEZVOUS": "3",
        "PADDLE_GLOO_HTTP_ENDPOINT": endpoint_list(ports.take(server_nodes[:1])),
        "FLAGS_enable_pir_api": "0",
        **shared_variables(options),
    }
    if "GLOG_minloglevel" not in {*os.environ, *plan.env}:
        shared["GLOG_minloglevel"] = "1"  # or sync and heter log several lines at every step
    if heter_workers:
        stages = {"STAGE_NUM": "2", "PADDLE_STAGE_TRAINERS_NUM": f"{len(trainers)},{heter_count}"}
        shared |= {HETER_WORKERS: endpoint_list(heter_workers), **stages}

    kind = _likely_device(plan)

    def variables(role: str, endpoint: Endpoint) -> dict[str, str]:
        return shared | {"TRAINING_ROLE": role, "POD_IP": endpoint[0], "PADDLE_PORT": str(endpoint[1])}

    for number, node_rank in enumerate(server_nodes):
        if node_rank == here:
            yield distcore.Process(role="server", rank=number, env=variables("PSERVER", servers[number]))
    for index, number in enumerate(number for number, node_rank in enumerate(heter_nodes) if node_rank == here):
        own = {
            "STAGE_ID": "2",
            "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST": endpoint_list(trainers),
            "PADDLE_WITH_GLOO": "0",
        }
        device = {"HETER_DEVICE_TYPE": kind} | ({} if kind == "cpu" else {f"FLAGS_selected_{kind}s": str(index)})
        own |= _unless_configured(plan, device)
        yield distcore.Process(
            role="heter_worker", rank=number, env=variables("HETER_TRAINER", heter_workers[number]) | own
        )
    for index, rank in enumerate(nodes[here].ranks):
        own = {"PADDLE_TRAINER_ID": str(rank)}
        if heter_workers:
            own |= {"STAGE_ID": "1", "PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST": endpoint_list(heter_workers)}
        elif len(nodes[here].ranks) > 1 and kind != "cpu":
            own |= _unless_configured(plan, {f"FLAGS_selected_{kind}s": str(index)})
        yield distcore.Process(rank=rank, env=variables("TRAINER", trainers[rank]) | own)


def _unless_configured(plan: PaddlePlan, variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in plan.env}


def _likely_device(plan: PaddlePlan) -> str:
    """The kind of device that the job will use.

    For ``auto``, go by the installed distribution's name, since the launcher must not import Paddle.
    """
    if plan.resources.accelerator != "auto":
        return plan.resources.accelerator
    from importlib import metadata

    for name, kind in _ACCELERATED_BUILDS.items():
        if any(metadata.distributions(name=name)) and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            return kind
    return "cpu"
