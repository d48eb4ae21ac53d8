"""The rank order and the limits of fleet's hybrid parallelism. Pickled Plans name this module, so it stays here."""

from __future__ import annotations

from collections.abc import Iterator

import distcore


class PaddleParallelConfig(distcore.ParallelConfig):
    """fleet orders ranks by dp, pp, sharding, sep and mp."""

    backend = "paddle"
    axis_order = ("replicate", "pipeline", "shard", "context", "model")

    def check(self, world_size: int) -> Iterator[distcore.Finding]:
        for name in ("pipeline_stage", "model_parallel", "context_parallel"):
            if self.zero_stage > 1 and getattr(self, name) > 1:
                message = f"zero_stage {self.zero_stage} does not combine with {name} {getattr(self, name)} on Paddle"
                yield distcore.Finding.error("conflicting-keys", "parallel.zero_stage", message, "set zero_stage to 1")
        if self.offload == "nvme":
            message = "Paddle offloads only to the CPU's memory"
            yield distcore.Finding.error("unsupported-setting", "parallel.offload", message, "set offload to cpu")
        elif self.offload == "cpu" and (self.zero_stage < 2 or self.shard_size == 1):
            message = "Paddle offloads only at zero_stage 2 or 3, in a sharding group of several ranks"
            hint = "set zero_stage to 2 on at least 2 ranks, or remove offload"
            yield distcore.Finding.error("unsupported-setting", "parallel.offload", message, hint)
