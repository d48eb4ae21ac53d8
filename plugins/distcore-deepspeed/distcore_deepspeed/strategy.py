"""The ``deepspeed`` backend."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pydantic

import distcore
from distcore_deepspeed import runtime
from distcore_deepspeed.config.build import DEFAULT_NVME_PATH, PRESETS, build_config
from distcore_deepspeed.config.checks import check_config
from distcore_torch import EngineStrategy

if TYPE_CHECKING:
    from distcore_torch import Engine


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


class DeepSpeedStrategy(EngineStrategy):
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

    @classmethod
    def processes(cls, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        # What the deepspeed command exports beyond torchrun's variables, for scripts that do not import distcore.
        node = environment.node_rank or 0
        ranks = environment.nodes[node].ranks
        variables = {"CROSS_RANK": str(node), "CROSS_SIZE": str(len(environment.nodes)), "LOCAL_SIZE": str(len(ranks))}
        if (accelerator := plan.resources.accelerator) != "auto":
            variables["DS_ACCELERATOR"] = "cuda" if accelerator == "gpu" else accelerator
        variables |= runtime.path_with_ninja()
        variables = {name: value for name, value in variables.items() if name not in plan.env}
        return [distcore.Process(rank=rank, env=variables) for rank in ranks]

    def describe(self) -> Mapping[str, Any]:
        return build_config(self.plan)

    def build_native(self) -> dict[str, Any]:
        if "deepspeed" in sys.modules:  # the script may hand this straight to deepspeed.initialize, with no setup()
            runtime.guard_builds()
        return distcore.expand(build_config(self.plan))

    def variables(self) -> Mapping[str, str]:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}  # DeepSpeed needs these even then
        return {**(alone if self.environment.world_size == 1 else {}), **super().variables()}

    def setup(self) -> None:
        runtime.prepare_runtime(self.native, self.device.type)
        super().setup()
        import deepspeed

        deepspeed.init_distributed(verbose=False)

    def teardown(self) -> None:
        import torch.distributed as dist

        super().teardown()
        if not dist.is_initialized():
            runtime.forget_groups()

    def engine_class(self) -> type[Engine]:
        from distcore_deepspeed.engine.pipeline import PipelineEngine
        from distcore_deepspeed.engine.zero import DeepSpeedEngine

        return PipelineEngine if self.plan.parallel.pipeline_stage > 1 else DeepSpeedEngine
