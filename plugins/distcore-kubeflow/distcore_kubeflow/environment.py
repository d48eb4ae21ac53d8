"""Read a pod's position in its job from the variables that Kubeflow's operators inject."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import distcore

_IN_A_POD = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT")
_CONVENTION = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
# No operator sets these, so they show that a launcher in the pod has given RANK and WORLD_SIZE its own meaning.
_FROM_A_LAUNCHER = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
_FIRST_POD = re.compile(r"([a-z0-9-]{1,63})-(?:master-0|worker-0|node-0-0)(?:\..*)?")
# On an IPv6 cluster, a PaddleJob's first pod gets its own address and the port without brackets.
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[^\]\s]+)\]|(?P<host>[^:\s]+|[0-9a-fA-F:]+(?=:)))(?::(?P<port>[0-9]{1,5}))?")


class KubeflowEnvironment(distcore.ClusterEnvironment):
    """A pod of a PyTorchJob, TrainJob or PaddleJob. It is a rank only with RANK and one process per pod."""

    name = "kubeflow"
    priority = distcore.PRIORITY_PLATFORM

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> KubeflowEnvironment | None:
        variables = distcore.Variables(environ)
        if not any(name in variables for name in _IN_A_POD):
            return None
        if any(name in variables for name in _FROM_A_LAUNCHER):
            environ = {name: value for name, value in environ.items() if name not in ("RANK", "WORLD_SIZE")}
            variables = distcore.Variables(environ)
        if _has_operator_variables(variables) or all(name in variables for name in _CONVENTION):
            return cls._read(environ)
        return None

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> KubeflowEnvironment | None:
        variables = distcore.Variables(environ)
        return cls._read(environ) if _has_operator_variables(variables) or variables.complete(*_CONVENTION) else None

    @classmethod
    def _read(cls, environ: Mapping[str, str]) -> KubeflowEnvironment:
        variables = distcore.Variables(environ)
        procs = _read_processes(variables)
        pods, is_range = _read_pods(variables, procs, _read_without_source(environ, "WORLD_SIZE", minimum=1))
        pod = _read_pod_index(variables, _read_without_source(environ, "PET_NODE_RANK"))
        elastic = is_range or "PET_RDZV_ENDPOINT" in variables
        values: dict[str, Any] = _read_main_endpoint(variables, environ.get("HOSTNAME", ""))
        # With "auto", the operator itself counts one process per pod, and a script that it starts directly is one.
        is_rank = not elastic and "RANK" in variables and "WORLD_SIZE" in variables
        is_rank = is_rank and (procs == 1 or not isinstance(procs, int))
        if is_rank:
            values |= {"global_rank": pod, "world_size": pods, "local_rank": 0, "local_world_size": 1}
            variables.sources.update(global_rank="RANK", world_size="WORLD_SIZE")
        return cls(
            creates_processes_externally=is_rank,
            node_rank=0 if pod is None and pods == 1 else pod,
            num_nodes=pods,
            procs_per_node=procs,
            elastic=elastic,
            sources=variables.sources,
            **values,
        )

    def launch_refusal(self) -> str | None:
        if self.node_rank is not None or self.elastic:
            return None
        fix = (
            "set PADDLE_RANK from the pod's label training.kubeflow.org/replica-index, as `distcore submit` does"
            if self.sources.get("num_nodes") == "PADDLE_NNODES"
            else "give the PyTorchJob a Master or an elasticPolicy"
        )
        return f"the operator does not say which of the job's {self.num_nodes} pods this is; {fix}, or pass --node-rank"


def _has_operator_variables(variables: distcore.Variables) -> bool:
    if "PET_NNODES" in variables or "PET_RDZV_ENDPOINT" in variables:
        return True
    # Paddle's own launcher sets PADDLE_MASTER for its ranks too, and the Paddle plugin reads those.
    is_paddle_job = "PADDLE_NNODES" in variables and "PADDLE_TRAINER_ID" not in variables
    return is_paddle_job and variables.complete("PADDLE_NNODES", "PADDLE_MASTER")


def _read_processes(variables: distcore.Variables) -> Any:
    text = variables.text("procs_per_node", "PET_NPROC_PER_NODE")
    if text is None or text in ("auto", "cpu", "gpu"):
        return text
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise _malformed("PET_NPROC_PER_NODE", text, "a positive integer, auto, cpu or gpu")
    return int(text)


def _read_pods(variables: distcore.Variables, procs: int | str | None, world: int | None) -> tuple[int | None, bool]:
    """The number of pods, and whether it was given as torchrun's MIN:MAX."""
    text = variables.text("num_nodes", "PET_NNODES") or ""
    if ":" in text:
        bounds = re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text)
        if not bounds or not 0 < int(bounds[1]) <= int(bounds[2]):
            raise _malformed("PET_NNODES", text, "a count, or MIN:MAX with 1 <= MIN <= MAX")
        return None, True
    pods = variables.integer("num_nodes", "PET_NNODES", "PADDLE_NNODES", "WORLD_SIZE", minimum=1)
    # Operators before v1.7 count pods in WORLD_SIZE, and later ones count processes.
    if pods and world and world not in (pods, pods * procs if isinstance(procs, int) else pods):
        raise distcore.DetectionError(
            f"WORLD_SIZE={world} counts neither the pods ({variables.sources['num_nodes']}={pods}) nor their "
            f"processes (PET_NPROC_PER_NODE={procs or ''}); leave these variables to the operator"
        )
    return pods, False


def _read_pod_index(variables: distcore.Variables, node_rank: int | None) -> int | None:
    # RANK comes first, because naming it as the source tells the core that it numbers pods here.
    index = variables.integer("node_rank", "RANK", "PET_NODE_RANK", "PADDLE_RANK")
    if node_rank not in (None, index):
        raise distcore.DetectionError(
            f"RANK={index} and PET_NODE_RANK={node_rank} both number this pod, and differ; leave them to the operator"
        )
    return index


def _read_main_endpoint(variables: distcore.Variables, hostname: str) -> dict[str, Any]:
    """The main address and port, and the job's name, which is part of the first pod's."""
    endpoint = variables.text("main_address", "PET_RDZV_ENDPOINT", "PADDLE_MASTER")
    if endpoint:
        source = variables.sources["main_address"]
        variables.sources["main_port"] = source
        parts = _ENDPOINT.fullmatch(endpoint)
        if not parts:
            raise _malformed(source, endpoint, "HOST:PORT")
        address = parts["ipv6"] or parts["host"]
        port = int(parts["port"]) if parts["port"] else None
    else:
        address = variables.text("main_address", "MASTER_ADDR", "PET_MASTER_ADDR")
        port = variables.integer("main_port", "MASTER_PORT", "PET_MASTER_PORT", minimum=1)
    # The first PyTorch operator tells the master "localhost", where no other pod would find it.
    if address == "localhost" and hostname.endswith("-master-0"):
        address = hostname
        variables.sources["main_address"] = "HOSTNAME"
    job_id = variables.text("job_id", "PET_RDZV_ID", "PADDLE_JOB_ID")
    first_pod = _FIRST_POD.fullmatch(address or "")
    if job_id is None and first_pod:
        job_id = first_pod[1]
        variables.sources["job_id"] = variables.sources["main_address"]
    return {"main_address": address, "main_port": port, "job_id": job_id}


def _read_without_source(environ: Mapping[str, str], name: str, minimum: int = 0) -> int | None:
    """An integer that is only checked against others, and so is not recorded as the source of any attribute."""
    return distcore.Variables(environ).integer(name, name, minimum=minimum)


def _malformed(name: str, text: str, expected: str) -> distcore.DetectionError:
    return distcore.DetectionError(f"{name} must be {expected}, not {text[:60]!r}; fix or unset it")
