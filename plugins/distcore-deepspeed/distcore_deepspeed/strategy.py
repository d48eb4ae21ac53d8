"""The ``deepspeed`` backend."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import distcore
from distcore_deepspeed import runtime
from distcore_deepspeed.config.build import PRESETS, build_config
from distcore_deepspeed.config.checks import check_config
from distcore_deepspeed.config.secrets import hide_secrets
from distcore_torch import EngineStrategy

if TYPE_CHECKING:
    from distcore_deepspeed.options import DeepSpeedOptions
    from distcore_torch import Backend

#: The names that all backends share for a layout.
_COMMON_PRESETS = {"ddp": 0, "zero1": 1, "fsdp": 3, "fsdp2": 3}


class DeepSpeedStrategy(EngineStrategy):
    """``native`` is the config dict for ``deepspeed.initialize``."""

    name = "deepspeed"
    Options = distcore.lazy_options("distcore_deepspeed.options", "DeepSpeedOptions")
    plan: distcore.Plan[DeepSpeedOptions]
    native: dict[str, Any]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        **PRESETS,
        **{name: {"parallel.zero_stage": stage} for name, stage in _COMMON_PRESETS.items()},
    }
    supports = (
        *("batch", "precision", "gradient_clipping", "collective_timeout"),
        *("parallel.zero_stage", "parallel.shard_size", "parallel.offload"),
        *("parallel.pipeline_stage", "parallel.micro_batch_num"),
        *("parallel.model_parallel", "parallel.context_parallel"),
    )
    degrees_without_engine = ("model_parallel", "context_parallel")
    frameworks = ("deepspeed", "torch")

    @classmethod
    def check(cls, plan: distcore.Plan) -> Iterable[distcore.Finding]:
        yield from check_config(plan)
        torch_section = plan.config.sections.get("torch")
        if isinstance(torch_section, Mapping) and _is_on(torch_section.get("compile")):
            message = "the deepspeed backend does not compile the model"
            hint = "remove it and call compile() on the model's blocks yourself, or use backend: torch"
            yield distcore.Finding.error("unsupported-setting", "torch.compile", message, hint)

    @classmethod
    def processes(cls, plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> Iterable[distcore.Process]:
        # What the deepspeed command exports beyond torchrun's variables, for scripts that do not import distcore.
        node = environment.node_rank or 0
        ranks = environment.nodes[node].ranks
        variables = {"CROSS_RANK": str(node), "CROSS_SIZE": str(len(environment.nodes)), "LOCAL_SIZE": str(len(ranks))}
        accelerator = plan.resources.accelerator
        if accelerator != "auto":
            variables["DS_ACCELERATOR"] = "cuda" if accelerator == "gpu" else accelerator
        variables |= runtime.path_with_ninja()
        processes = []
        for local_rank, process in enumerate(super().processes(plan, environment)):
            own = variables | runtime.open_mpi_variables(str(local_rank))
            own = {name: value for name, value in own.items() if name not in plan.env}
            processes.append(distcore.Process(rank=process.rank, env={**process.env, **own}))
        return processes

    def describe(self) -> Mapping[str, Any]:
        return hide_secrets(build_config(self.plan))

    def build_native(self) -> dict[str, Any]:
        if "deepspeed" in sys.modules:  # the script may pass this straight to deepspeed.initialize, with no setup()
            runtime.guard_builds()
        return distcore.expand(build_config(self.plan))

    def variables(self) -> Mapping[str, str]:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}  # DeepSpeed needs these even then
        return {**(alone if self.environment.world_size == 1 else {}), **super().variables()}

    def setup(self) -> None:
        if self.device.index is not None:
            # DeepSpeed takes it for the index of its device, which is 0 where each rank sees only its own.
            os.environ["LOCAL_RANK"] = str(self.device.index)
        runtime.prepare_runtime(self.native, self.device.type, self.group_timeout)
        super().setup()
        import deepspeed

        deepspeed.init_distributed(verbose=False)

    def teardown(self) -> None:
        import torch.distributed as dist

        super().teardown()
        if not dist.is_initialized():
            runtime.forget_groups()

    def backend_class(self) -> type[Backend]:
        from distcore_deepspeed.engine.pipeline import PipelineBackend
        from distcore_deepspeed.engine.zero import DeepSpeedBackend

        return PipelineBackend if self.plan.parallel.pipeline_stage > 1 else DeepSpeedBackend


def _is_on(value: object) -> bool:
    try:
        return value is not None and distcore.as_boolean(value)
    except ValueError:
        return True
