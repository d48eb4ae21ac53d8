"""Ranks that Lightning starts itself. They have LOCAL_RANK, NODE_RANK and WORLD_SIZE, but no RANK of their own."""

from __future__ import annotations

import math
from collections.abc import Mapping

import distcore

#: The number of ranks on each node, which Lightning does not export. It is set only in jobs that this plugin starts.
PROCS = "DISTCORE_LIGHTNING_PROCS"


class LightningRank(distcore.ClusterEnvironment):
    """A rank that Lightning started, or the process that started it."""

    name = "lightning"
    priority = distcore.PRIORITY_LAUNCHER

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> LightningRank | None:
        variables = distcore.Variables(environ)
        # RANK indicates another launcher, except in a pod, where it numbers the pod and every child inherits it.
        if "RANK" in variables and PROCS not in variables and "PET_NNODES" not in variables:
            return None
        return cls.detect_forced(environ)

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> LightningRank | None:
        variables = distcore.Variables(environ)
        if not all(name in variables for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")):
            return None
        local_rank = variables.integer("local_rank", "LOCAL_RANK") or 0
        node_rank = variables.integer("node_rank", "NODE_RANK") or 0
        world = variables.integer("world_size", "WORLD_SIZE", minimum=1) or 1
        procs = variables.integer("local_world_size", PROCS, "LOCAL_WORLD_SIZE", minimum=1)
        if procs and world % procs:
            source = variables.sources["local_world_size"]
            raise distcore.DetectionError(f"WORLD_SIZE={world} is not a multiple of {source}={procs}; fix or unset one")
        procs = procs or _infer_procs_per_node(world, node_rank, local_rank, environ.get("PET_NNODES", ""))
        rank = None
        if procs:
            rank = node_rank * procs + local_rank
        elif node_rank == 0:
            rank = local_rank
        return cls(
            global_rank=rank,
            world_size=world,
            local_rank=local_rank,
            local_world_size=procs,
            node_rank=node_rank,
            num_nodes=world // procs if procs else None,
            main_address=variables.text("main_address", "MASTER_ADDR"),
            main_port=variables.integer("main_port", "MASTER_PORT", minimum=1),
            sources=variables.sources | ({} if rank is None else {"global_rank": "LOCAL_RANK"}),
        )

    def variables(self) -> dict[str, str]:
        procs = {PROCS: str(self.local_world_size)} if self.local_world_size else {}
        return super().variables() | {"NODE_RANK": str(self.node_rank)} | procs


def _infer_procs_per_node(world: int, node_rank: int, local_rank: int, pods: str) -> int | None:
    """The number of ranks on each node, if only one number is consistent with this rank's variables."""
    limit = min(math.isqrt(world), 4096)
    divisors = {divisor for low in range(1, limit + 1) if world % low == 0 for divisor in (low, world // low)}
    fits = [procs for procs in divisors if local_rank < procs and node_rank < world // procs]
    if not fits:
        raise distcore.DetectionError(
            f"WORLD_SIZE={world} is too small for LOCAL_RANK={local_rank} on NODE_RANK={node_rank}; fix or unset them"
        )
    fits = [procs for procs in fits if str(world // procs) == pods] or fits
    return fits[0] if len(fits) == 1 else None
