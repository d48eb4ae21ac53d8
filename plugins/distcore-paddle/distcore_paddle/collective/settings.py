"""A collective plan as the attributes of a ``fleet.DistributedStrategy``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distcore_paddle.options import PaddlePlan


def passes_per_step(plan: PaddlePlan) -> int:
    """The micro-batches that one rank runs for each step of the optimizer."""
    return plan.parallel.micro_batch_num * (plan.batch.accumulation or 1)


def collective_settings(plan: PaddlePlan) -> dict[str, Any]:
    parallel = plan.parallel
    layout = plan.layout
    passes = passes_per_step(plan)
    settings: dict[str, Any] = {
        "hybrid_configs": {
            "dp_degree": layout.size("replicate"),
            "mp_degree": parallel.model_parallel,
            "pp_degree": parallel.pipeline_stage,
            "sharding_degree": layout.size("shard"),
            "sep_degree": parallel.context_parallel,
        }
    }
    if parallel.zero_stage > 1:
        offload = parallel.offload == "cpu"
        settings["sharding"] = True
        settings["sharding_configs"] = {
            "stage": parallel.zero_stage,
            "sharding_degree": layout.size("shard"),
            "optimize_offload": offload,
        }
    if parallel.pipeline_stage > 1:
        size = {"micro_batch_size": plan.batch.micro_size} if plan.batch.micro_size else {}
        settings["pipeline_configs"] = {"accumulate_steps": passes, **size}
    elif passes > 1:
        settings["gradient_merge"] = True
        settings["gradient_merge_configs"] = {"k_steps": passes, "avg": True}
    if plan.precision != "fp32":
        is_bf16 = plan.precision == "bf16"
        settings["amp"] = True
        settings["amp_configs"] = {"use_pure_bf16": is_bf16, "use_dynamic_loss_scaling": not is_bf16}
    return settings


def keys_beyond_the_engine(plan: PaddlePlan) -> list[str]:
    """The plan's settings that only fleet's wrappers can train with."""
    is_set = {
        "parallel.model_parallel": plan.parallel.model_parallel > 1,
        "parallel.context_parallel": plan.parallel.context_parallel > 1,
        "parallel.zero_stage": plan.parallel.zero_stage > 1 and plan.layout.size("shard") > 1,
    }
    return [key for key, flag in is_set.items() if flag]
