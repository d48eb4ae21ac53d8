"""Read a host's position in a training job from the SM_* variables."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import distcore

_PORT = 7777  # the one that SageMaker's own launchers use
_GROUPS = "SM_DISTRIBUTION_INSTANCE_GROUPS"
_HOSTS_OF_GROUPS = "SM_INSTANCE_GROUPS_DICT"


class SageMakerEnvironment(distcore.ClusterEnvironment):
    """A host of a training job. One outside the distribution's instance groups has the role ``auxiliary``."""

    name = "sagemaker"
    priority = distcore.PRIORITY_PLATFORM

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> SageMakerEnvironment | None:
        variables = distcore.Variables(environ)
        if not variables.complete("SM_HOSTS", "SM_CURRENT_HOST"):
            return None
        all_hosts = _names("SM_HOSTS", _json(environ, "SM_HOSTS"))
        host = variables.text("node_rank", "SM_CURRENT_HOST") or ""
        if host not in all_hosts:
            raise distcore.DetectionError(f"SM_CURRENT_HOST={host[:60]!r} is not among SM_HOSTS; fix or unset them")
        listed = _distribution_hosts(environ, all_hosts)
        source = _GROUPS if listed else "SM_HOSTS"
        variables.sources.update(num_nodes=source, main_address=source)
        listed = listed or all_hosts
        hosts = sorted(listed, key=_natural_order)
        position: dict[str, Any]
        if "OMPI_COMM_WORLD_RANK" in variables:
            # mpirun copies the first listed host's variables to every rank, and puts rank 0 on that host.
            position = {"main_address": listed[0], "node_rank": 0 if len(hosts) == 1 else None}
            del variables.sources["node_rank"]
        elif host in hosts:
            position = {"main_address": hosts[0], "node_rank": hosts.index(host)}
        else:
            others = sorted(set(all_hosts) - set(hosts), key=_natural_order)
            position = {"main_address": hosts[0], "role": "auxiliary", "role_rank": others.index(host)}
            variables.sources["role_rank"] = variables.sources.pop("node_rank")
        return cls(
            creates_processes_externally=False,
            num_nodes=len(hosts),
            main_port=variables.integer("main_port", "MASTER_PORT", "SM_MASTER_PORT", minimum=1) or _PORT,
            job_id=variables.text("job_id", "TRAINING_JOB_NAME"),
            network_interface=variables.text("network_interface", "SM_NETWORK_INTERFACE_NAME"),
            procs_per_node=_processes(environ, variables),
            sources=variables.sources,
            **position,
        )

    def launch_refusal(self) -> str | None:
        if self.role != "worker":
            return (
                f"this host is outside the instance groups that train ({_GROUPS}), so it has no ranks; "
                "run its own program here, or pass --standalone"
            )
        if self.node_rank is None:
            return "under MPI, SM_CURRENT_HOST names the first host on every host; run the script itself"
        return None


def _natural_order(host: str) -> tuple[list[int | str], str]:
    """algo-10 comes after algo-9."""
    parts = re.split(r"([0-9]{1,18})", host)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], host


def _json(environ: Mapping[str, str], name: str) -> object:
    try:
        return json.loads(environ.get(name, "").strip() or "null")
    except (ValueError, RecursionError):
        raise distcore.DetectionError(f"{name} must be JSON, not {environ[name][:60]!r}; fix or unset it") from None


def _names(variable: str, value: object) -> list[str]:
    if isinstance(value, list):
        distinct = {name for name in value if isinstance(name, str) and name.strip()}
        if len(distinct) == len(value):
            return value
    raise distcore.DetectionError(f'{variable} must list different names, as in ["a","b"]; fix or unset it')


def _distribution_hosts(environ: Mapping[str, str], all_hosts: list[str]) -> list[str]:
    """The hosts of the groups that train, in SageMaker's order; empty where the job names no such groups."""
    named = _json(environ, _GROUPS)
    groups = _json(environ, _HOSTS_OF_GROUPS)
    chosen = [] if named is None else _names(_GROUPS, named)
    # A job without instance groups still names the group homogeneousCluster, and older toolkits do not list its hosts.
    if not chosen or (not groups and chosen == ["homogeneousCluster"]):
        return []
    if not isinstance(groups, dict) or not all(isinstance(groups.get(name), dict) for name in chosen):
        raise distcore.DetectionError(f"{_GROUPS} names a group that {_HOSTS_OF_GROUPS} lacks; fix or unset them")
    hosts = [host for name in groups if name in chosen for host in _names(_HOSTS_OF_GROUPS, groups[name].get("hosts"))]
    if not hosts or not set(_names(_HOSTS_OF_GROUPS, hosts)) <= set(all_hosts):
        raise distcore.DetectionError(f"the hosts in {_HOSTS_OF_GROUPS} are not among SM_HOSTS; fix or unset them")
    return hosts


def _processes(environ: Mapping[str, str], variables: distcore.Variables) -> int | None:
    """The processes on each host, as SageMaker counts them: what the job asks for, or else one for each GPU."""
    parameters = _json(environ, "SM_FRAMEWORK_PARAMS")
    asked = parameters.get("sagemaker_mpi_num_of_processes_per_host") if isinstance(parameters, dict) else None
    if asked is None:
        gpus = variables.integer("procs_per_node", "SM_NUM_GPUS")
        if not gpus:
            variables.sources.pop("procs_per_node", None)
        return gpus or None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(asked)):
        raise distcore.DetectionError(
            "sagemaker_mpi_num_of_processes_per_host in SM_FRAMEWORK_PARAMS must be a positive integer; fix the job"
        )
    variables.sources["procs_per_node"] = "SM_FRAMEWORK_PARAMS"
    return int(asked)
