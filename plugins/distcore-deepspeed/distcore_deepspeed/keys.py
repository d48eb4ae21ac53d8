"""The keys of DeepSpeed 0.20's config, so that a typo is found where DeepSpeed is not installed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import distcore
from distcore import Finding
from distcore_deepspeed.settings import AUTO, ZERO

Reader = Callable[[Any], Any]


def _within(read: Reader, low: float, high: float | None = None) -> Reader:
    def bounded(value: Any) -> Any:
        number = read(value)
        if number < low or (high is not None and number > high):
            raise ValueError(f"expected {f'at least {low}' if high is None else f'{low} to {high}'}, got {number}")
        return number

    return bounded


def _whole(value: Any) -> int:
    """Sizes are commonly written as 5e8."""
    return distcore.as_integer(distcore.as_number(value) if isinstance(value, str) and "e" in value.lower() else value)


def _one_of(*words: str) -> Reader:
    def read(value: Any) -> str:
        word = "none" if value is False or str(value).lower() in ("no", "off") else str(value).strip().lower()
        if word not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return read


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("expected text")
    return value


def _mapping(value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of keys")
    return copy.deepcopy(value)


def _each(reader: Reader, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), reader)


_FLAG, _ANY = distcore.as_boolean, copy.deepcopy
_SIZE, _POSITIVE = _within(_whole, 0), _within(_whole, 1)
_AMOUNT, _SHARE = _within(distcore.as_number, 0), _within(distcore.as_number, 0, 1)
_OFFLOAD = {"device": _one_of("none", "cpu", "nvme"), "nvme_path": _text, "buffer_count": _SIZE, "pin_memory": _FLAG}
_STAGE_3 = {
    **_each(_SIZE, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_each(_SIZE, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **_each(_FLAG, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"),
}
_ZERO = {
    "stage": _within(_whole, 0, 3),
    "reduce_bucket_size": _POSITIVE,
    "offload_param": _OFFLOAD | _each(_SIZE, "buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD
    | _each(_FLAG, "pipeline_read pipeline_write fast_init super_offload")
    | _each(_SHARE, "ratio cpuadam_cores_perc"),
    **_STAGE_3,
    **{f"stage3_{name}": reader for name, reader in _STAGE_3.items()},
    **_each(_SIZE, "allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_each(_mapping, "zenflow reflow leaf_module"),
    **_each(
        _FLAG,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm
        compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint cpu_offload
        cpu_offload_param cpu_offload_use_pin_memory stage3_gather_fp16_weights_on_model_save ignore_unused_parameters
        legacy_stage1 round_robin_gradients parameter_alignment zero_quantized_weights zero_quantized_gradients
        zero_quantized_nontrainable_weights memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory""",
    ),
}
_BF16 = _each(
    _FLAG, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)
_FP16 = {
    "loss_scale": _AMOUNT,
    **_each(_FLAG, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
    **_each(_whole, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
}
#: A reader for each key, or the table of a block.
KEYS: dict[str, Any] = {
    ZERO: _ZERO,
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
    **_each(_POSITIVE, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_each(_POSITIVE, "sequence_parallel_size data_parallel_size"),
    **_each(_SIZE, "steps_per_print vocabulary_size"),
    **_each(_AMOUNT, "gradient_clipping gradient_predivide_factor"),
    **_each(
        _FLAG,
        """managed_gradient_accumulation dump_state disable_python_gc disable_allgather prescale_gradients
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown memory_breakdown
        use_data_before_expert_parallelism dataloader_drop_last""",
    ),
    **_each(_ANY, "communication_data_type seq_parallel_communication_data_type gradient_allreduce_op log_level"),
    **_each(
        _mapping,
        """optimizer scheduler aio activation_checkpointing comms_logger tensorboard wandb comet csv_monitor
        torch_autocast flops_profiler autotuning hybrid_engine pipeline data_efficiency checkpoint data_types
        datastates weight_quantization compile timers tensor_parallel expert_parallel""",
    ),
}
#: Features of older releases. A file may be meant for one of those, so they are kept.
REMOVED = {
    *("nebula", "compression_training", "amp", "quantize_training", "sparse_gradients", "eigenvalue"),
    *("sparse_attention", "elasticity", "graph_harvesting", "curriculum_learning", "progressive_layer_drop"),
    *(f"{ZERO}.{name}" for name in ("mics_shard_size", "mics_hierarchical_params_gather", "zeropp_loco_param")),
}
#: The blocks in which DeepSpeed refuses a key that it does not know. Elsewhere it ignores one.
_STRICT = (ZERO, "fp16", "bf16", "bfloat16")


def read_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """A copy of ``config`` without its invalid values, and findings under DeepSpeed's own dotted keys.

    Text that spells a number or a boolean becomes one: to DeepSpeed, ``"false"`` is true.
    """
    config = dict(config)
    if isinstance(config.get(ZERO), bool):  # the oldest spelling
        config[ZERO] = {"stage": int(config[ZERO])}
        if "allgather_size" in config:
            config[ZERO]["allgather_bucket_size"] = config.pop("allgather_size")
    findings: list[Finding] = []
    return _read_block(config, KEYS, "", findings), findings


def _read_block(block: Any, table: Mapping[str, Any], prefix: str, findings: list[Finding]) -> dict[str, Any]:
    result = {}
    for name, value in _mapping(block).items():
        key, reader = prefix + name, table.get(name)
        try:
            if reader is None:
                findings.append(_stray(key, name, table))
                result[name] = value
            elif value is None:  # an empty key or section, on which DeepSpeed would crash
                continue
            elif isinstance(reader, Mapping):
                result[name] = _read_block(value, reader, f"{key}.", findings)
            elif reader is not _mapping and str(value).strip().lower() == AUTO:
                result[name] = AUTO
            else:
                result[name] = reader(value)
        except ValueError as error:
            findings.append(Finding.error("invalid-value", key, str(error), f"correct {key}"))
    return result


def _stray(key: str, name: str, table: Mapping[str, Any]) -> Finding:
    if key in REMOVED:
        message = "this feature has been removed from DeepSpeed: 0.20.3 refuses a config that has the key"
        return Finding.warning("removed-feature", key, message, "remove it, or train with an older DeepSpeed")
    hint = distcore.did_you_mean(name, table)
    hint = hint if hint.startswith("did") else "remove it"
    if key.partition(".")[0] in _STRICT:
        return Finding.error("unknown-key", key, "DeepSpeed has no such key, and refuses it", hint)
    return Finding.warning("unknown-key", key, "DeepSpeed has no such key; it is passed on, and ignored", hint)
