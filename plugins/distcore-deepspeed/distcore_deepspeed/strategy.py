"""The ``deepspeed`` backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

import distcore
from distcore_deepspeed.checks import check_config
from distcore_deepspeed.config import DEFAULT_NVME_PATH, PRESETS, build_config
from distcore_torch import ProcessGroupStrategy


class DeepSpeedOptions(distcore.Options):
    config: dict[str, Any] = pydantic.Field(
        default_factory=dict, description="Keys of DeepSpeed's own JSON, which are passed on to it."
    )
    nvme_path: str | None = pydantic.Field(
        None,
        min_length=1,
        description=f"The folder for the swap files of `offload: nvme`; by default `{DEFAULT_NVME_PATH}`.",
    )

    @pydantic.field_validator("config", mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class DeepSpeedStrategy(ProcessGroupStrategy):
    """``native`` is the config dict for ``deepspeed.initialize``."""

    name = "deepspeed"
    Options = DeepSpeedOptions
    presets = PRESETS
    supports = (
        *("batch", "precision", "gradient_clipping"),
        *("parallel.zero_stage", "parallel.shard_size", "parallel.offload"),
        *("parallel.pipeline_stage", "parallel.micro_batch_num"),
        *("parallel.model_parallel", "parallel.context_parallel"),
    )
    frameworks = ("deepspeed", "torch")

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        return check_config(plan)

    def describe(self) -> Mapping[str, Any]:
        return build_config(self.plan)

    def build_native(self) -> dict[str, Any]:
        return distcore.expand(build_config(self.plan))

    def setup(self) -> None:
        from distcore_deepspeed.runtime import prepare_runtime

        super().setup()
        prepare_runtime(self.native, self.device.type)
