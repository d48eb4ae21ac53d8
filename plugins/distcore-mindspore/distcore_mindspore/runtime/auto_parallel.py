"""The context's keywords as calls on ``AutoParallel``, the API that is to replace it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mindspore import nn
from mindspore.parallel.auto_parallel import AutoParallel

import distcore
from distcore_mindspore.keywords import SHARDED

#: For each keyword with a value other than its default, the method that sets it.
_SWITCHES = {
    ("gradients_mean", True): "enable_gradients_mean",
    ("gradient_fp32_sync", False): "disable_gradient_fp32_sync",
    ("loss_repeated_mean", False): "disable_loss_repeated_mean",
    ("force_fp32_communication", True): "enable_fp32_communication",
}


def wrap(cell: nn.Cell, keywords: Mapping[str, Any]) -> AutoParallel:
    refusals = list(_refusals(keywords))
    if refusals:
        raise distcore.ConfigError(refusals)
    is_searched = keywords["parallel_mode"] == "auto_parallel"
    wrapped = AutoParallel(cell, parallel_mode=keywords["search_mode"] if is_searched else "semi_auto")
    wrapped.dataset_strategy(
        keywords.get("dataset_strategy", "full_batch" if keywords["full_batch"] else "data_parallel")
    )
    for (key, value), method in _SWITCHES.items():
        if keywords.get(key) is value:
            getattr(wrapped, method)()
    if keywords["enable_parallel_optimizer"]:
        names = {"optimizer_weight_shard_size": "shard_size", "parallel_optimizer_threshold": "threshold"}
        wrapped.hsdp(**{names.get(key, key): value for key, value in keywords["parallel_optimizer_config"].items()})
    schedule = {key.removeprefix("pipeline_"): value for key, value in keywords.get("pipeline_config", {}).items()}
    wrapped.pipeline(keywords["pipeline_stages"], keywords.get("pipeline_result_broadcast", False), **schedule)
    files = keywords.get("strategy_ckpt_config", {})
    if "load_file" in files:
        wrapped.load_param_strategy_file(files["load_file"])
    if "save_file" in files:
        wrapped.save_param_strategy_file(files["save_file"])
    if files.get("only_trainable_params") is False:
        wrapped.disable_strategy_file_only_for_trainable_params()
    return wrapped


def _refusals(keywords: Mapping[str, Any]) -> Iterator[distcore.Finding]:
    hint = "use the cell without auto_parallel(): the context that setup() has set covers this"
    if keywords["parallel_mode"] not in SHARDED:
        message = f"AutoParallel has no {keywords['parallel_mode']} mode"
        yield distcore.Finding.error("unsupported-setting", "strategy", message, hint)
    for key, value in (("search_mode", "dynamic_programming"), ("enable_alltoall", False)):
        if keywords.get(key) == value:
            message = f"AutoParallel cannot set {key} to {value}"
            yield distcore.Finding.error("unsupported-setting", f"mindspore.{key}", message, hint)
