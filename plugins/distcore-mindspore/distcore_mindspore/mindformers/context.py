"""The ``parallel`` section, which MindFormers hands to ``set_auto_parallel_context``."""

from __future__ import annotations

import distcore
from distcore_mindspore.mindformers.file import File, one_of, positive
from distcore_mindspore.mindformers.job import Job

#: Keys that go to the ``mindspore`` section, which validates them, each with MindFormers' default if it has one.
_PASSED_THROUGH = {
    "search_mode": "sharding_propagation",
    "gradients_mean": False,
    "enable_alltoall": False,
    "pipeline_config": None,
    "pipeline_result_broadcast": None,
    "loss_repeated_mean": None,
    "gradient_fp32_sync": None,
    "force_fp32_communication": None,
    "parameter_broadcast": None,
}
_TRANSLATED = (
    "parallel_mode",
    "device_num",
    "pipeline_stages",
    "auto_pipeline",
    "full_batch",
    "dataset_strategy",
    "enable_parallel_optimizer",
    "parallel_optimizer_config",
    "strategy_ckpt_config",
    "strategy_ckpt_load_file",
    "strategy_ckpt_save_file",
)
#: The rest of MindSpore's keywords.
_NOT_APPLIED = (
    "global_rank",
    "pipeline_segments",
    "auto_parallel_search_mode",
    "sharding_propagation",
    "group_ckpt_save_file",
    "grad_accumulation_step",
    "all_reduce_fusion_config",
    "communi_parallel_mode",
    "optimizer_weight_shard_size",
    "optimizer_weight_shard_aggregated_save",
    "comm_fusion",
    "dump_local_norm",
    "dump_local_norm_path",
    "dump_device_local_norm",
)
_SHARDING = "parallel.parallel_optimizer_config"
_SHARDING_KEYS = (
    "gradient_accumulation_shard",
    "parallel_optimizer_threshold",
    "optimizer_weight_shard_size",
    "optimizer_level",
)


def translate(file: File, job: Job) -> list[str]:
    """Returns the keys that are set and that the plan does not apply."""
    section = file.section("parallel", (*_PASSED_THROUGH, *_TRANSLATED, *_NOT_APPLIED))
    for name, default in _PASSED_THROUGH.items():
        value = section.get(name)
        file.set(f"mindspore.{name}", default if value is None else value, f"parallel.{name}")
    for name in ("load_file", "save_file"):
        key = f"parallel.strategy_ckpt_{name}"
        file.set(f"mindspore.strategy_ckpt_config.{name}", file.raw(key), key)
    for name, value in file.section("parallel.strategy_ckpt_config").items():
        file.set(f"mindspore.strategy_ckpt_config.{name}", value, f"parallel.strategy_ckpt_config.{name}")
    key = "parallel.pipeline_stages"
    file.warn_if_overridden(key, file.count(key), job.stages, "parallel_config.pipeline_stage decides")
    if section.get("device_num") is not None:
        message = "MindFormers replaces device_num with the number of ranks that were launched"
        file.warn("overridden-value", "parallel.device_num", message, "remove it")
    _set_inputs(file, job)
    _set_optimizer_sharding(file, job)
    return [f"parallel.{name}" for name in _NOT_APPLIED if section.get(name) is not None]


def _set_inputs(file: File, job: Job) -> None:
    key = "parallel.full_batch"
    split_key = "parallel.dataset_strategy"
    is_full = file.flag(key, default=True)
    split = file.raw(split_key)
    if not job.is_sharded:
        file.warn_if_overridden(key, is_full, False, "only the semi-auto and auto modes read whole batches")
    else:
        file.set("mindspore.full_batch", is_full, key)
    if job.is_sharded and not is_full and isinstance(split, list):
        file.set("mindspore.dataset_strategy", split, split_key)
    elif job.is_sharded and not is_full and job.run_mode != "predict":
        message = "with full_batch false, MindFormers needs a list that says how each input is split"
        hint = f"set dataset_strategy to [[{job.degree('data_parallel')}, 1], ...], or full_batch to true"
        file.error("missing-key", split_key if split is not None else key, message, hint)
    elif split is not None and split != ("full_batch" if job.is_sharded and is_full else "data_parallel"):
        message = "MindFormers uses dataset_strategy only as a list, with full_batch false, in a sharded mode"
        file.warn("overridden-value", split_key, message, "remove it, or set full_batch to false")


def _set_optimizer_sharding(file: File, job: Job) -> None:
    key = "parallel.enable_parallel_optimizer"
    old_key = "parallel_config.optimizer_shard"
    file.section(_SHARDING, _SHARDING_KEYS)
    is_on = file.flag(key)
    if job.mode in ("stand_alone", "hybrid_parallel"):
        file.warn_if_overridden(key, is_on, False, f"{job.mode} mode does not shard the optimizer")
        is_on = False
    file.warn_if_overridden(old_key, file.flag(old_key), is_on, "only parallel.enable_parallel_optimizer counts")
    stage = _zero_stage(file)
    if not is_on:
        stage = 0
    elif not job.is_sharded:
        stage = 1
    file.set("parallel.zero_stage", stage, key)

    threshold_key = f"{_SHARDING}.parallel_optimizer_threshold"
    size_key = f"{_SHARDING}.optimizer_weight_shard_size"
    file.set(f"mindspore{threshold_key.removeprefix('parallel')}", file.raw(threshold_key), threshold_key)
    size = file.get(size_key, lambda value: None if distcore.as_integer(value) == -1 else positive(value), None)
    if size and is_on and job.is_sharded and job.degree("data_parallel") % size == 0:
        file.set("parallel.shard_size", size, size_key)
    else:  # MindSpore also shards across the other ranks that hold the same slice
        file.set(f"mindspore{size_key.removeprefix('parallel')}", size, size_key)


def _zero_stage(file: File) -> int:
    key = f"{_SHARDING}.optimizer_level"
    shard_key = f"{_SHARDING}.gradient_accumulation_shard"
    level = file.get(key, one_of({"level1": 1, "level2": 2, "level3": 3}), None)
    if level in (1, 3) and file.raw(shard_key) is not None:
        message = f"MindSpore refuses gradient_accumulation_shard beside optimizer_level level{level}"
        file.error("conflicting-keys", shard_key, message, "remove gradient_accumulation_shard")
    return level or (2 if file.flag(shard_key) else 1)
