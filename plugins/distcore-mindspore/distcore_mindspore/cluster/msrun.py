"""The variables of MindSpore's own launcher, which users may also export by hand."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import distcore

SIMULATION = "MS_SIMULATION_LEVEL"
_ROLES = {"MS_WORKER": "worker", "MS_SCHED": "scheduler", "MS_PSERVER": "server", "MS_SERVER": "server"}


class Msrun(distcore.ClusterEnvironment):
    """A worker or the scheduler of a MindSpore cluster, or one simulated rank of a dry run."""

    name = "msrun"
    priority = distcore.PRIORITY_LAUNCHER

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> Msrun | None:
        variables = distcore.Variables(environ)
        if SIMULATION in variables and "RANK_SIZE" in variables:
            world_size = variables.integer("world_size", "RANK_SIZE", minimum=1) or 1
            rank = variables.integer("global_rank", "RANK_ID") or 0
            return cls(global_rank=rank, world_size=world_size, device_index=0, sources=variables.sources)
        # MS_SCHED_PORT alone does not mean msrun: it also chooses the scheduler's port under other launchers.
        if "MS_ROLE" not in variables and "MS_WORKER_NUM" not in variables:
            return None
        if not variables.complete("MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "MS_SCHED_PORT"):
            return None
        role = variables.text("role", "MS_ROLE") or ""
        if role not in _ROLES:
            raise distcore.DetectionError(f"MS_ROLE must be one of {', '.join(_ROLES)}, not {role[:60]!r}")
        position: dict[str, Any] = {"role_rank": 0} if _ROLES[role] == "scheduler" else {}
        if _ROLES[role] == "worker":
            position["global_rank"] = _rank(variables, environ)
            position["local_rank"] = variables.integer("local_rank", "DEVICE_ID")
        world_size = variables.integer("world_size", "MS_WORKER_NUM", minimum=1) or 1
        if (position.get("local_rank") or 0) >= world_size or (world_size == 1 and role == "MS_WORKER"):
            position["device_index"] = position.pop("local_rank")  # set by hand, it may name any free device
        return cls(
            role=_ROLES[role],
            world_size=world_size,
            main_address=variables.text("main_address", "MS_SCHED_HOST"),
            main_port=variables.integer("main_port", "MS_SCHED_PORT", minimum=1),
            sources=variables.sources,
            **position,
        )


def _rank(variables: distcore.Variables, environ: Mapping[str, str]) -> int | None:
    """None for a worker with a name or with no id: the scheduler numbers those when they join."""
    if "MS_NODE_ID" not in variables or re.fullmatch(r"[\w.:-]*[A-Za-z][\w.:-]*", environ["MS_NODE_ID"].strip()):
        return None
    return variables.integer("global_rank", "MS_NODE_ID")
