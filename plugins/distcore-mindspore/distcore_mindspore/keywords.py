"""A Plan as the keywords of ``set_auto_parallel_context``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import distcore

if TYPE_CHECKING:
    from distcore_mindspore.options import MindSporeOptions

#: The modes in which MindSpore's graph compiler splits the model.
SHARDED = ("semi_auto_parallel", "auto_parallel")
#: The modes in which every rank differentiates its own copy, and the gradients are then reduced.
REPLICATED = ("data_parallel", "hybrid_parallel")
#: The presets that all backends share, and the mode that has each one's layout.
_SHARED_PRESETS = {"ddp": "data_parallel", "fsdp": "semi_auto_parallel", "fsdp2": "semi_auto_parallel"}


def parallel_mode(plan: distcore.Plan[MindSporeOptions]) -> str:
    """The plan's preset under MindSpore's name for it."""
    preset = plan.strategy or "stand_alone"
    return _SHARED_PRESETS.get(preset, preset)


def context_keywords(plan: distcore.Plan[MindSporeOptions], rank: int | None) -> dict[str, Any]:
    """The keywords as JSON data."""
    from distcore_mindspore.options import ContextOptions  # here, since it loads pydantic

    parallel = plan.parallel
    mode = parallel_mode(plan)
    given = plan.options.model_dump(mode="json", include=set(ContextOptions.model_fields), exclude_none=True)
    keywords = {
        "parallel_mode": mode,
        "device_num": plan.world_size,
        **({} if rank is None else {"global_rank": rank}),
        # A sharded graph computes the loss of the whole batch, so its gradients are right as a sum.
        "gradients_mean": mode in REPLICATED,
        "full_batch": mode in SHARDED and given.get("dataset_strategy", "full_batch") == "full_batch",
        "pipeline_stages": parallel.pipeline_stage,
        "enable_parallel_optimizer": parallel.optimizer_shard and not plan.options.manual_parallel,
        **({"search_mode": "sharding_propagation"} if mode == "auto_parallel" else {}),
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
