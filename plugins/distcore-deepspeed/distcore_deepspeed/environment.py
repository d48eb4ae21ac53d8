"""Ranks that the ``deepspeed`` command started."""

from __future__ import annotations

from collections.abc import Mapping

import distcore


class DeepSpeedLauncher(distcore.ClusterEnvironment):
    """The RANK convention, with the launcher's own names for the node and its size."""

    name = "deepspeed"
    priority = distcore.PRIORITY_LAUNCHER + 5

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> DeepSpeedLauncher | None:
        variables = distcore.Variables(environ)
        if "CROSS_RANK" not in variables or not variables.complete("CROSS_RANK", "CROSS_SIZE", "RANK", "WORLD_SIZE"):
            return None
        return cls(
            global_rank=variables.integer("global_rank", "RANK"),
            world_size=variables.integer("world_size", "WORLD_SIZE", minimum=1) or 1,
            local_rank=variables.integer("local_rank", "LOCAL_RANK"),
            local_world_size=variables.integer("local_world_size", "LOCAL_SIZE", minimum=1),
            node_rank=variables.integer("node_rank", "CROSS_RANK"),
            num_nodes=variables.integer("num_nodes", "CROSS_SIZE", minimum=1),
            main_address=variables.text("main_address", "MASTER_ADDR"),
            main_port=variables.integer("main_port", "MASTER_PORT", minimum=1),
            sources=variables.sources,
        )
