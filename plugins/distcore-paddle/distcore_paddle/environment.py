"""The variables of Paddle's own launchers: ``paddle.distributed.launch`` and ``fleetrun``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore

#: A host and a port.
Endpoint = tuple[str, int]
SERVERS = "PADDLE_PSERVERS_IP_PORT_LIST"
HETER_WORKERS = "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST"
TRAINERS = "PADDLE_TRAINER_ENDPOINTS"
#: Each TRAINING_ROLE, with our name for it and the variable that lists its members.
ROLES = {
    "TRAINER": ("worker", TRAINERS),
    "PSERVER": ("server", SERVERS),
    "HETER_TRAINER": ("heter_worker", HETER_WORKERS),
}


def endpoints(environ: Mapping[str, str], variable: str) -> list[Endpoint]:
    """The hosts and ports that a variable lists."""
    found = []
    for entry in filter(None, (entry.strip() for entry in environ.get(variable, "").split(","))):
        host, _, port = entry.rpartition(":")
        if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
            raise distcore.DetectionError(f"{variable} must list HOST:PORT pairs, not {entry[:60]!r}; fix or unset it")
        found.append((host, int(port)))
    return found


class PaddleLaunch(distcore.ClusterEnvironment):
    """A trainer, a server or a heter worker that Paddle's launcher started."""

    name = "paddle"
    priority = distcore.PRIORITY_LAUNCHER

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> PaddleLaunch | None:
        variables = distcore.Variables(environ)
        if not any(name in variables for name in ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID", SERVERS)):
            return None
        training_role = variables.text("role", "TRAINING_ROLE") or "TRAINER"
        if training_role not in ROLES:
            raise distcore.DetectionError(
                f"TRAINING_ROLE must be one of {', '.join(ROLES)}, not {training_role[:60]!r}"
            )
        role, members = ROLES[training_role]
        needed = ["PADDLE_TRAINER_ID"] if role == "worker" else ["TRAINING_ROLE", members, "POD_IP", "PADDLE_PORT"]
        if role == "worker" and SERVERS in variables:
            needed += ["TRAINING_ROLE", SERVERS]
        if not variables.complete("PADDLE_TRAINERS_NUM", *needed):
            return None
        world = variables.integer("world_size", "PADDLE_TRAINERS_NUM", minimum=1) or 1
        trainers = endpoints(environ, TRAINERS)
        if trainers and len(trainers) != world:
            raise distcore.DetectionError(
                f"{TRAINERS} lists {len(trainers)} trainers, but PADDLE_TRAINERS_NUM={world}; make them agree"
            )
        values: dict[str, Any]
        if role == "worker":
            values = _trainer_ranks(variables, [host for host, _ in trainers])
        else:
            values = {"role_rank": _index_in_role(variables, members, endpoints(environ, members))}
        for variable in ("PADDLE_MASTER", TRAINERS, SERVERS):
            found = endpoints(environ, variable)
            if found:
                values["main_address"], values["main_port"] = found[0]
                variables.sources |= {"main_address": variable, "main_port": variable}
                break
        job_id = variables.text("job_id", "PADDLE_JOB_ID")
        return cls(role=role, world_size=world, job_id=job_id, sources=variables.sources, **values)


def _trainer_ranks(variables: distcore.Variables, hosts: list[str]) -> dict[str, Any]:
    """This process's place among the nodes.

    Paddle's launcher sets no node rank, and in the server modes no local rank, so both come from the hosts.
    """
    rank = variables.integer("global_rank", "PADDLE_TRAINER_ID") or 0
    values = {
        "local_rank": variables.integer("local_rank", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"),
        "local_world_size": variables.integer("local_world_size", "PADDLE_LOCAL_SIZE", minimum=1),
    }
    if rank < len(hosts):
        nodes = list(dict.fromkeys(hosts))
        own = hosts[rank]
        implied = {"local_rank": hosts[:rank].count(own), "local_world_size": hosts.count(own)}
        # With several launchers on one host, the hosts contradict the variables and are ignored.
        if all(values[name] in (None, value) for name, value in implied.items()):
            values = {**implied, "node_rank": nodes.index(own), "num_nodes": len(nodes)}
            variables.sources = dict.fromkeys(values, TRAINERS) | variables.sources
    return {"global_rank": rank, **values}


def _index_in_role(variables: distcore.Variables, variable: str, members: list[Endpoint]) -> int:
    own = (variables.text("role_rank", "POD_IP"), variables.integer("role_rank", "PADDLE_PORT", minimum=1))
    for index, member in enumerate(members):
        if member == own:
            return index
    raise distcore.DetectionError(f"POD_IP:PADDLE_PORT is {own[0]}:{own[1]}, which {variable} must list as written")
