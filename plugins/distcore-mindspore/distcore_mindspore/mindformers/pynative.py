"""The schema of MindFormers' PyNative trainer, which shards the model itself and leaves MindSpore's context alone."""

from __future__ import annotations

import distcore
from distcore_mindspore.mindformers.file import File, positive

_DEGREES = {
    "tensor_parallel": "model_parallel",
    "pipeline_parallel": "pipeline_stage",
    "context_parallel": "context_parallel",
    "expert_parallel": "expert_parallel",
}
_TRANSLATED = (*_DEGREES, "data_parallel_shard")
_NOT_APPLIED = (
    "data_parallel_shard_strategy",
    "reshard_after_forward_policy",
    "cpu_offload",
    "disable_gradient_division",
    "dense_fsdp_shard_size",
    "context_parallel_method",
    "context_parallel_async",
    "context_parallel_mask_type",
    "ulysses_degree_in_cp",
    "pipeline_parallel_layers_per_stage",
    "pipeline_parallel_schedule",
    "pipeline_parallel_microbatch_size",
    "pipeline_parallel_interleave_num",
    "pipeline_parallel_overlap_p2p",
    "pipeline_parallel_overlap_b_f",
    "pipeline_parallel_enable_dxdw_split",
    "pipeline_parallel_p2p_transport",
    "sequence_parallel",
    "enable_mc2",
    "enable_loss_parallel",
    "npu_nums_per_device",
    "moe_token_dispatcher_type",
    "expert_parallel_async_d2h",
    "expert_parallel_use_safe_tokens",
)


def translate(file: File) -> None:
    section = file.section("parallelism", (*_TRANSLATED, *_NOT_APPLIED))
    for key, value in {"mode": "pynative", "manual_parallel": True, "allow_repeats": False}.items():
        file.set(f"mindspore.{key}", value, "parallelism")
    file.set("strategy", "stand_alone", "parallelism")
    file.set_device_and_precision("model.compute_dtype")
    for name, ours in _DEGREES.items():
        file.set(f"parallel.{ours}", file.count(f"parallelism.{name}"), f"parallelism.{name}")
    key = "parallelism.data_parallel_shard"
    file.set("parallel.zero_stage", 3, key)
    file.set("parallel.shard_size", file.get(key, _shard_size, None), key)
    degree = file.count("parallelism.tensor_parallel")
    if degree > 1 and not file.flag("parallelism.sequence_parallel"):
        message = (
            f"tensor_parallel is {degree}, which MindFormers' PyNative trainer runs only with sequence parallelism"
        )
        file.error("conflicting-keys", "parallelism.tensor_parallel", message, "set sequence_parallel to true")
    not_applied = _set_training(file)
    file.warn_not_applied(
        [*(f"parallelism.{name}" for name in _NOT_APPLIED if section.get(name) is not None), *not_applied]
    )


def _shard_size(value: object) -> int | None:
    return None if distcore.as_integer(value) < 0 else positive(value)


def _set_training(file: File) -> list[str]:
    """Returns the keys that are set and that the plan does not apply."""
    file.section("training")
    norm = file.get("training.max_norm", distcore.as_number, 1.0)
    if norm > 0:
        file.set("gradient_clipping", norm, "training.max_norm")
    local_key = "training.local_batch_size"
    global_key = "training.global_batch_size"
    local = file.count(local_key)
    total = file.get(global_key, positive, None)
    file.set("batch.micro_size", local, local_key)
    # MindFormers' pipeline takes any number of micro-batches, but a plan needs a multiple of the number of stages.
    stages = file.count("parallelism.pipeline_parallel")
    if total and stages > 1 and total % (local * stages):
        return [global_key]
    file.set("batch.global_size", total, global_key)
    return []
