"""MindSpore's rank order."""

from __future__ import annotations

from collections.abc import Iterator

import distcore


class MindSporeParallelConfig(distcore.ParallelConfig):
    """Stages are the outermost. Ranks that the degrees leave over repeat their neighbours' work."""

    backend = "mindspore"
    axis_order = ("pipeline", "replicate", "shard", "context", "model", "repeat")

    def check(self, world_size: int) -> Iterator[distcore.Finding]:
        copy = self.model_parallel * self.pipeline_stage * self.context_parallel
        used = int(self.data_parallel) * copy
        equation = f"{self.equation()} = {used}"
        fix = f"use {used} ranks" + ("" if world_size % copy else f", or set data_parallel to {world_size // copy}")
        if world_size % used:
            message = f"{equation}, which does not divide the {world_size} devices"
            yield distcore.Finding.error("world-mismatch", "parallel.data_parallel", message, fix)
        elif used < world_size:
            message = f"{equation}, so on {world_size} devices the same work is repeated {world_size // used} times"
            yield distcore.Finding.warning("repeated-work", "parallel.data_parallel", message, fix)

    def equation(self) -> str:
        """The product of the degrees, spelt out."""
        names = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel")
        return " x ".join(f"{name} ({getattr(self, name)})" for name in names)
