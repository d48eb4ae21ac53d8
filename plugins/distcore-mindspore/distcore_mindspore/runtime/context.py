"""MindSpore's auto-parallel context, which is global to the process."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import mindspore

import distcore
from distcore_mindspore.runtime import internals

_DEFAULTS = {"parallel_mode": "stand_alone", "device_num": 1, "pipeline_stages": 1, "enable_parallel_optimizer": False}
# Resetting is the only way to undo some keys, so even those that distcore never sets have to be put back.
_READABLE = (
    *_DEFAULTS,
    "global_rank",
    "gradients_mean",
    "gradient_fp32_sync",
    "loss_repeated_mean",
    "auto_pipeline",
    "pipeline_result_broadcast",
    "search_mode",
    "sharding_propagation",
    "parameter_broadcast",
    "full_batch",
    "dataset_strategy",
    "force_fp32_communication",
    "all_reduce_fusion_config",
    "communi_parallel_mode",
    "optimizer_weight_shard_size",
    "optimizer_weight_shard_aggregated_save",
    "enable_alltoall",
    "comm_fusion",
    "strategy_ckpt_config",
    "dump_local_norm",
    "dump_local_norm_path",
    "dump_device_local_norm",
)


def conflicts(plan: distcore.Plan) -> Iterator[distcore.Finding]:
    """Where the plan differs from a context that the script has set, and may have built cells for."""
    current = {key: mindspore.get_auto_parallel_context(key) for key in _DEFAULTS}
    if current == _DEFAULTS:
        return
    hint = "make them agree, or leave set_auto_parallel_context to setup()"
    stages = current["pipeline_stages"]
    if stages != plan.parallel.pipeline_stage:
        message = (
            f"pipeline_stage is {plan.parallel.pipeline_stage}, but MindSpore's context has pipeline_stages={stages}"
        )
        yield distcore.Finding.error("context-conflict", "parallel.pipeline_stage", message, hint)
    sharded = current["enable_parallel_optimizer"]
    if sharded != plan.parallel.optimizer_shard:
        message = (
            f"optimizer_shard is {plan.parallel.optimizer_shard}, "
            f"which replaces enable_parallel_optimizer={sharded} in MindSpore's context"
        )
        yield distcore.Finding.warning("context-conflict", "parallel.optimizer_shard", message, hint)


@contextmanager
def applied(keywords: Mapping[str, Any]) -> Iterator[None]:
    before = read()
    try:
        _write(before | {"parallel_optimizer_config": {}} if "parallel_optimizer_config" in keywords else before)
        mindspore.set_auto_parallel_context(**keywords)
        yield
    finally:
        _write(before)


def read() -> dict[str, Any]:
    """The context, as keywords that would set it."""
    values = {}
    for key in _READABLE:
        with suppress(ValueError):  # another version of MindSpore may not have it
            values[key] = mindspore.get_auto_parallel_context(key)
    if isinstance(values["dataset_strategy"], list):
        values["dataset_strategy"] = tuple(map(tuple, values["dataset_strategy"]))
    schedule = {key: mindspore.get_auto_parallel_context(key) for key in ("pipeline_interleave", "pipeline_scheduler")}
    return values | {"pipeline_config": schedule, "parallel_optimizer_config": internals.parallel_optimizer_config()}


def _write(values: Mapping[str, Any]) -> None:
    """Defaults are left unset: MindSpore treats a key that was set to its default differently from one that was not."""
    mindspore.reset_auto_parallel_context()
    defaults = read()
    mindspore.set_auto_parallel_context(**{key: value for key, value in values.items() if value != defaults[key]})
