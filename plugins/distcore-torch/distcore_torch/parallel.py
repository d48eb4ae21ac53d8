"""The layouts that torch can build."""

from __future__ import annotations

from collections.abc import Iterator

import distcore
from distcore import Finding


class TorchParallelConfig(distcore.ParallelConfig):
    """Ranks in the order of the DeviceMesh, which keeps a tensor-parallel group on neighbouring devices."""

    backend = "torch"
    axis_order = ("pipeline", "replicate", "shard", "context", "model")

    def check(self, world_size: int) -> Iterator[Finding]:
        if self.offload == "nvme":
            message = "torch cannot offload to NVMe"
            hint = "set offload to cpu, or use the backend deepspeed"
            yield Finding.error("unsupported-setting", "parallel.offload", message, hint)
        elif self.offload == "cpu" and self.zero_stage < 2:
            message = f"torch offloads only what FSDP2 shards, and zero_stage is {self.zero_stage}"
            yield Finding.error("unsupported-setting", "parallel.offload", message, "set zero_stage to 2 or 3")
