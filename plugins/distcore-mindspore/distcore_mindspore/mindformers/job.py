"""The parallel mode and the degrees that MindFormers would really use for a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel", "expert_parallel")


@dataclass(frozen=True, kw_only=True)
class Job:
    run_mode: str
    #: The parallel mode that takes effect, under MindSpore's name for it.
    mode: str
    is_parallel: bool
    #: The degrees that take effect. A ``data_parallel`` of None stands for every device.
    degrees: Mapping[str, int | None]
    #: Why those differ from the file's, where they do.
    reason: str

    def degree(self, name: str) -> int:
        return self.degrees[name] or 1

    @property
    def stages(self) -> int:
        return self.degree("pipeline_stage")

    @property
    def is_sharded(self) -> bool:
        return self.mode in ("semi_auto_parallel", "auto_parallel")

    @property
    def is_training(self) -> bool:
        return self.run_mode in ("train", "finetune")
