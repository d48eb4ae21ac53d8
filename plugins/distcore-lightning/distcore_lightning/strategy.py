"""A Plan as a Lightning strategy and the Trainer's keywords."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from distcore_torch import ProcessGroupStrategy


class LightningStrategy(ProcessGroupStrategy):
    name = "lightning"
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"ddp": {}}
    supports = ("batch",)
    frameworks = ("pytorch_lightning", "lightning")
    starts_own_ranks = True

    def describe(self) -> Mapping[str, Any]:
        resources = self.plan.resources
        return {
            "strategy": "ddp",
            "accelerator": resources.accelerator,
            "devices": resources.procs_per_node,
            "num_nodes": resources.nodes,
            "accumulate_grad_batches": self.plan.batch.accumulation,
        }

    def build_native(self) -> Any:
        from pytorch_lightning.strategies import DDPStrategy

        return DDPStrategy()

    def trainer_kwargs(self) -> dict[str, Any]:
        return {**self.describe(), "strategy": self.native}
