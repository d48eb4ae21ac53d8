"""The environments that the core knows: a lone process, and RANK and WORLD_SIZE from several launchers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distcore.cluster.environment import (
    PRIORITY_LAUNCHER,
    PRIORITY_LOCAL,
    PRIORITY_VARIABLES,
    RANK_VARIABLES,
    ClusterEnvironment,
    Variables,
)
from distcore.errors import DetectionError


def _read_convention(variables: Variables) -> dict[str, Any]:
    values: dict[str, Any] = {"main_address": variables.text("main_address", "MASTER_ADDR")}
    for attribute, name in RANK_VARIABLES.items():
        if attribute not in values:
            names = (name, "NODE_RANK") if attribute == "node_rank" else (name,)
            values[attribute] = variables.integer(attribute, *names, minimum=0 if attribute.endswith("rank") else 1)
    values["restart_count"] = variables.integer("restart_count", "TORCHELASTIC_RESTART_COUNT") or 0
    return values | {"sources": variables.sources}


class Local(ClusterEnvironment):
    """A process that nothing launched."""

    name = "local"
    priority = PRIORITY_LOCAL

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> Local:
        variables = Variables(environ)
        return cls(
            creates_processes_externally=False,
            node_rank=0,
            num_nodes=1,
            main_address=variables.text("main_address", "MASTER_ADDR"),
            main_port=variables.integer("main_port", "MASTER_PORT", minimum=1),
            sources=variables.sources,
        )


class RankVariables(ClusterEnvironment):
    """RANK and WORLD_SIZE, from a launcher that sets no variable of its own."""

    name = "variables"
    priority = PRIORITY_VARIABLES

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> RankVariables | None:
        variables = Variables(environ)
        values = _read_convention(variables) if "RANK" in variables or "WORLD_SIZE" in variables else {}
        return cls(**values) if variables.complete("RANK", "WORLD_SIZE") else None

    def launch_refusal(self) -> str | None:
        # Platforms such as Azure ML start one process on each node, and set NODE_RANK but no LOCAL_WORLD_SIZE.
        is_node = self.node_rank == self.global_rank and not self.local_rank and self.local_world_size is None
        return None if is_node and self.num_nodes in (None, self.world_size) else super().launch_refusal()


class Torchrun(ClusterEnvironment):
    """A rank that torchrun started."""

    name = "torchrun"
    priority = PRIORITY_LAUNCHER + 10

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> Torchrun | None:
        variables = Variables(environ)
        if "TORCHELASTIC_RUN_ID" not in variables or not variables.complete(
            "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"
        ):
            return None
        is_named = environ["TORCHELASTIC_RUN_ID"] != "none"
        job_id = variables.text("job_id", "TORCHELASTIC_RUN_ID") if is_named else None
        return cls(job_id=job_id, **_read_convention(variables))


class DistcoreRun(ClusterEnvironment):
    """A process that ``distcore run`` started, in any role."""

    name = "distcore"
    priority = PRIORITY_LAUNCHER + 20

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> DistcoreRun | None:
        variables = Variables(environ)
        job_id = variables.text("job_id", "DISTCORE_JOB_ID")
        # A torchrun that was started inside the job replaces the run id, and its ranks are then the real ones.
        if job_id is None or job_id != environ.get("TORCHELASTIC_RUN_ID"):
            return None
        role = variables.text("role", "DISTCORE_ROLE") or "worker"
        if not variables.complete("DISTCORE_JOB_ID", "WORLD_SIZE", "RANK" if role == "worker" else "ROLE_RANK"):
            return None
        if role != "worker" and "RANK" in variables:
            raise DetectionError(f"RANK is set, but DISTCORE_ROLE says that this process is a {role}; unset one")
        role_rank = variables.integer("role_rank", "ROLE_RANK")
        return cls(job_id=job_id, role=role, role_rank=role_rank, **_read_convention(variables))
