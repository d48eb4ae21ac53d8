"""A Plan as the keywords of ``set_auto_parallel_context``."""

from __future__ import annotations

from typing import Any

import distcore
from distcore_mindspore.options import ContextOptions

#: The modes in which MindSpore's graph compiler splits the model.
SHARDED = ("semi_auto_parallel", "auto_parallel")
#: The modes in which every rank differentiates its own copy, and the gradients are then reduced.
REPLICATED = ("data_parallel", "hybrid_parallel")


def context_keywords(plan: distcore.Plan, rank: int | None) -> dict[str, Any]:
    """The keywords as JSON data."""
    parallel = plan.parallel
    given = plan.options.model_dump(mode="json", include=set(ContextOptions.model_fields), exclude_none=True)
    keywords = {
        "parallel_mode": plan.strategy,
        "device_num": plan.world_size,
        **({} if rank is None else {"global_rank": rank}),
        # A sharded graph computes the loss of the whole batch, so its gradients are right as a sum.
        "gradients_mean": plan.strategy in REPLICATED,
        "full_batch": plan.strategy in SHARDED and given.get("dataset_strategy", "full_batch") == "full_batch",
        "pipeline_stages": parallel.pipeline_stage,
        "enable_parallel_optimizer": parallel.optimizer_shard and not plan.options.manual_parallel,
        **({"search_mode": "sharding_propagation"} if plan.strategy == "auto_parallel" else {}),
        **given,
    }
    if keywords["enable_parallel_optimizer"]:
        sharding = {"optimizer_level": f"level{parallel.zero_stage}"}
        size = {"optimizer_weight_shard_size": parallel.shard_size} if plan.is_set("parallel.shard_size") else {}
        keywords["parallel_optimizer_config"] = sharding | size | given.get("parallel_optimizer_config", {})
    return keywords


def passes_per_step(plan: distcore.Plan) -> int:
    """How many micro-batches go into one update."""
    return plan.parallel.micro_batch_num * (plan.batch.accumulation or 1)
