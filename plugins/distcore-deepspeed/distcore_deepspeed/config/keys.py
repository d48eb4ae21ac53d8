"""The keys of DeepSpeed 0.20's config, so that a typo is found where DeepSpeed is not installed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import distcore
from distcore import Finding
from distcore_deepspeed.config.settings import AUTO, ZERO

Reader = Callable[[Any], Any]


def _within(read: Reader, low: float, high: float | None = None) -> Reader:
    def bounded(value: Any) -> Any:
        number = read(value)
        if number < low or (high is not None and number > high):
            allowed = f"at least {low}" if high is None else f"{low} to {high}"
            raise ValueError(f"expected {allowed}, got {number}")
        return number

    return bounded


def _integer(value: Any) -> int:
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


def _block(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of keys")
    return value


def _parse_text(value: Any, *readers: Reader) -> Any:
    """A copy in which each string is converted by the first of ``readers`` that accepts it."""
    if isinstance(value, Mapping):
        return {name: _parse_text(inner, *readers) for name, inner in value.items()}
    if isinstance(value, list):
        return [_parse_text(inner, *readers) for inner in value]
    if isinstance(value, str):
        for read in readers:
            with contextlib.suppress(ValueError):
                return read(value)
    return value


def _mapping(value: Any) -> Any:
    return _parse_text(_block(value), distcore.as_boolean)


def _numbers(value: Any) -> Any:
    return _parse_text(_block(value), distcore.as_boolean, distcore.as_integer, distcore.as_number)


def _tensor_parallel(value: Any) -> Any:
    block = _mapping(value)
    if block.get("autotp_size") not in (None, AUTO):
        block["autotp_size"] = _SIZE(block["autotp_size"])
    return block


def _keys(reader: Reader, names: str) -> dict[str, Any]:
    """A table in which all of these names have one reader."""
    return dict.fromkeys(names.split(), reader)


_FLAG = distcore.as_boolean
_ANY = copy.deepcopy
_SIZE = _within(_integer, 0)
_POSITIVE = _within(_integer, 1)
_AMOUNT = _within(distcore.as_number, 0)
_SHARE = _within(distcore.as_number, 0, 1)
_OFFLOAD = {"device": _one_of("none", "cpu", "nvme"), "nvme_path": _text, "buffer_count": _SIZE, "pin_memory": _FLAG}
_STAGE_3 = {
    **_keys(_SIZE, "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    **_keys(_SIZE, "max_live_parameters max_reuse_distance module_granularity_threshold"),
    **_keys(_FLAG, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential"),
}
_ZERO = {
    "stage": _within(_integer, 0, 3),
    "reduce_bucket_size": _POSITIVE,
    "offload_param": _OFFLOAD | _keys(_SIZE, "buffer_size max_in_cpu"),
    "offload_optimizer": _OFFLOAD
    | _keys(_FLAG, "pipeline_read pipeline_write fast_init super_offload")
    | _keys(_SHARE, "ratio cpuadam_cores_perc"),
    **_STAGE_3,
    **{f"stage3_{name}": reader for name, reader in _STAGE_3.items()},
    **_keys(_SIZE, "allgather_bucket_size sub_group_size zero_hpz_partition_size"),
    **_keys(_mapping, "zenflow reflow leaf_module"),
    **_keys(
        _FLAG,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm
        compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint cpu_offload
        cpu_offload_param cpu_offload_use_pin_memory stage3_gather_fp16_weights_on_model_save ignore_unused_parameters
        legacy_stage1 round_robin_gradients parameter_alignment zero_quantized_weights zero_quantized_gradients
        zero_quantized_nontrainable_weights memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory""",
    ),
}
_BF16 = _keys(
    _FLAG, "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
)
_FP16 = {
    "loss_scale": _AMOUNT,
    **_keys(_FLAG, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
    **_keys(_integer, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
}
#: A reader for each key, or the table of a block.
KEYS: dict[str, Any] = {
    ZERO: _ZERO,
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
    **_keys(_POSITIVE, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_keys(_POSITIVE, "sequence_parallel_size data_parallel_size"),
    **_keys(_SIZE, "steps_per_print vocabulary_size"),
    **_keys(_AMOUNT, "gradient_clipping gradient_predivide_factor"),
    **_keys(
        _FLAG,
        """managed_gradient_accumulation dump_state disable_python_gc disable_allgather prescale_gradients
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown memory_breakdown
        use_data_before_expert_parallelism dataloader_drop_last deterministic_mode""",
    ),
    **_keys(_one_of("fp32", "fp16", "bf16"), "communication_data_type seq_parallel_communication_data_type"),
    "gradient_allreduce_op": _one_of("mean", "sum"),
    "log_level": _ANY,
    "optimizer": {"type": _text, "params": _numbers, "legacy_fusion": _FLAG},
    "scheduler": {"type": _text, "params": _numbers},
    "aio": _keys(_POSITIVE, "block_size queue_depth intra_op_parallelism")
    | _keys(_FLAG, "single_submit overlap_events use_gds"),
    "activation_checkpointing": {"number_checkpoints": _SIZE}
    | _keys(_FLAG, "partition_activations contiguous_memory_optimization cpu_checkpointing profile")
    | {"synchronize_checkpoint_boundary": _FLAG},
    "pipeline": {"stages": _POSITIVE, "partition": _text, "activation_checkpoint_interval": _SIZE}
    | _keys(_FLAG, "seed_layers pipe_partitioned grad_partitioned use_reentrant"),
    "torch_autocast": {"enabled": _FLAG, "dtype": _text, "lower_precision_safe_modules": _ANY},
    "data_types": _keys(_text, "grad_accum_dtype param_dtype buffer_dtype") | {"keep_in_fp32_modules": _ANY},
    "checkpoint": {"tag_validation": _text, "parallel_write": _mapping, "writer": _mapping}
    | _keys(_FLAG, "load_universal use_node_local_storage checkpoint_serialization"),
    "flops_profiler": {"recompute_fwd_factor": _AMOUNT, "output_file": _text}
    | _keys(_FLAG, "enabled detailed")
    | _keys(_integer, "profile_step module_depth top_modules"),
    "tensor_parallel": _tensor_parallel,
    **_keys(
        _mapping,
        """comms_logger tensorboard wandb comet csv_monitor autotuning hybrid_engine data_efficiency datastates_ckpt
        weight_quantization quantization compile timers expert_parallel""",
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
    for name, value in _block(block).items():
        key = prefix + name
        reader = table.get(name)
        try:
            if reader is None:
                findings.append(_unknown_key(key, name, table))
                result[name] = copy.deepcopy(value)
            elif value is None:  # an empty key or section, on which DeepSpeed may crash
                continue
            elif isinstance(reader, Mapping):
                result[name] = _read_block(value, reader, f"{key}.", findings)
            elif reader not in (_mapping, _numbers, _tensor_parallel) and str(value).strip().lower() == AUTO:
                result[name] = AUTO
            else:
                result[name] = reader(value)
        except ValueError as error:
            findings.append(Finding.error("invalid-value", key, str(error), f"correct {key}"))
    return result


def _unknown_key(key: str, name: str, table: Mapping[str, Any]) -> Finding:
    if key in REMOVED:
        message = "this feature has been removed from DeepSpeed: 0.20.3 refuses a config that has the key"
        return Finding.warning("removed-feature", key, message, "remove it, or train with an older DeepSpeed")
    hint = distcore.did_you_mean(name, table)
    if not hint.startswith("did"):
        hint = "remove it"
    homes = [block for block, keys in KEYS.items() if isinstance(keys, Mapping) and name in keys]
    if name in KEYS:
        hint = "move it to the top level"
    elif len(homes) == 1:
        hint = f"move it into {homes[0]}"
    if key.partition(".")[0] in _STRICT:
        return Finding.error("unknown-key", key, "DeepSpeed has no such key, and refuses it", hint)
    return Finding.warning("unknown-key", key, "DeepSpeed has no such key; it is passed on, and ignored", hint)
