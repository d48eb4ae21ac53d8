"""MindSpore's rank order."""

from __future__ import annotations

from collections.abc import Iterator

import distcore


class MindSporeParallelConfig(distcore.ParallelConfig):
    """Pipeline stages are the outermost axis. Ranks that the degrees do not use repeat their neighbours' work."""

    backend = "mindspore"
    axis_order = ("pipeline", "replicate", "shard", "context", "model", "repeat")

    def check(self, world_size: int) -> Iterator[distcore.Finding]:
        ranks_per_replica = self.model_parallel * self.pipeline_stage * self.context_parallel
        data = max(world_size // ranks_per_replica, 1) if self.data_parallel == "auto" else self.data_parallel
        used = data * ranks_per_replica
        equation = (
            f"data_parallel ({data}) x model_parallel ({self.model_parallel}) x pipeline_stage ({self.pipeline_stage}) "
            f"x context_parallel ({self.context_parallel}) = {used}"
        )
        fix = f"use {used} ranks"
        if world_size % ranks_per_replica == 0:
            fix += f", or set data_parallel to {world_size // ranks_per_replica}"
        if world_size % used:
            message = f"{equation}, which does not divide the {world_size} devices"
            yield distcore.Finding.error("world-mismatch", "parallel.data_parallel", message, fix)
        elif used < world_size:
            message = f"{equation}, so on {world_size} devices the same work is repeated {world_size // used} times"
            yield distcore.Finding.warning("repeated-work", "parallel.data_parallel", message, fix)
