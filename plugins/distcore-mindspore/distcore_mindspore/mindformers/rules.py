"""What MindFormers would refuse, often only after it has loaded the data and built the model."""

from __future__ import annotations

import distcore
from distcore_mindspore.mindformers.file import MODEL, File, one_of, positive
from distcore_mindspore.mindformers.job import Job

_ALGORITHMS = {name: name for name in ("colossalai_cp", "ulysses_cp", "hybrid_cp")} | {"hybird_cp": "hybrid_cp"}
_SEQUENCE_PARALLEL = "parallel_config.use_seq_parallel"
_SCHEDULER = "parallel.pipeline_config.pipeline_scheduler"


def context_parallel_algo(file: File) -> str:
    return file.get("parallel_config.context_parallel_algo", one_of(_ALGORITHMS), "colossalai_cp")


def check(file: File, job: Job) -> None:
    if not job.is_parallel:
        return
    if file.flag("parallel.auto_pipeline"):
        message = "MindFormers does not choose pipeline stages by itself"
        file.error("unsupported-setting", "parallel.auto_pipeline", message, "set it to false")
    _check_run_mode(file, job)
    _check_pipeline(file, job)
    if job.mode == "semi_auto_parallel":
        _check_sequences(file, job)
        _check_context_parallel(file, job)


def _check_run_mode(file: File, job: Job) -> None:
    data = job.degree("data_parallel")
    if job.run_mode == "eval" and job.stages > 1:
        message = f"pipeline_stage is {job.stages}, but MindFormers does not evaluate with a pipeline"
        file.error("conflicting-keys", "parallel_config.pipeline_stage", message, "set pipeline_stage to 1")
    if job.run_mode == "predict_with_train_model" and job.is_sharded:
        if data > 1:
            message = f"data_parallel is {data}, but {job.run_mode} runs one copy of the model"
            file.error("conflicting-keys", "parallel_config.data_parallel", message, "set data_parallel to 1")
        if not file.flag("parallel.full_batch", default=True):
            message = f"{job.run_mode} needs every rank to read the whole batch"
            file.error("conflicting-keys", "parallel.full_batch", message, "set full_batch to true")
    if job.mode == "stand_alone" and job.stages > 1 and data > 1:
        message = "MindFormers' inference layers order ranks by replica and then by stage; the plan does the reverse"
        hint = "take a rank's stage and replica from MindFormers' own groups, not from plan.layout"
        file.warn("different-rank-order", "parallel_config.pipeline_stage", message, hint)


def _check_pipeline(file: File, job: Job) -> None:
    scheduler = str(file.raw(_SCHEDULER)).strip().lower()
    if scheduler == "seqvpp" and file.count("parallel_config.seq_split_num") == 1:
        message = "the scheduler seqvpp needs sequences that are split"
        file.error("conflicting-keys", _SCHEDULER, message, "set parallel_config.seq_split_num above 1, or use seqpipe")
    if scheduler == "zero_bubble_v":
        parts = file.count(f"{MODEL}.pp_interleave_num")
        if parts != 2:
            message = f"the scheduler zero_bubble_v gives each rank 2 parts of the pipeline, not {parts}"
            file.error("conflicting-keys", _SCHEDULER, message, f"set {MODEL}.pp_interleave_num to 2")
    if not job.is_training or file.flag("swap_config.swap") or not file.is_readable("parallel_config.pipeline_stage"):
        return
    for name in ("recompute", "select_recompute", "select_comm_recompute"):
        layers = file.raw(f"recompute_config.{name}")
        if isinstance(layers, list) and len(layers) > job.stages and all(isinstance(count, int) for count in layers):
            message = f"{name} has {len(layers)} entries, one for each stage, but pipeline_stage is {job.stages}"
            file.error("conflicting-keys", f"recompute_config.{name}", message, f"keep at most {job.stages}")


def _check_sequences(file: File, job: Job) -> None:
    if file.flag(_SEQUENCE_PARALLEL) or not file.is_readable(_SEQUENCE_PARALLEL):
        return
    keys = ("moe_config.expert_num", f"{MODEL}.n_routed_experts", f"{MODEL}.num_experts")
    experts = max(file.get(key, distcore.as_integer, 1) for key in keys)
    fix = "set use_seq_parallel to true"
    degree = job.degree("model_parallel")
    if job.is_training and experts > 1 and degree > 1:
        message = f"MindFormers trains {experts} experts with model_parallel {degree} only with sequence parallelism"
        file.error("conflicting-keys", _SEQUENCE_PARALLEL, message, fix)
    if file.get(f"{MODEL}.fine_grain_interleave", distcore.as_integer, 1) > 1 and job.degree("context_parallel") == 1:
        message = "fine_grain_interleave needs sequence or context parallelism"
        file.error("conflicting-keys", f"{MODEL}.fine_grain_interleave", message, fix)


def _check_context_parallel(file: File, job: Job) -> None:
    key = "parallel_config.context_parallel"
    degree = job.degree("context_parallel")
    if degree == 1:
        return
    # A model that is not a legacy one may have the setting in its own config.json.
    if not file.flag(f"{MODEL}.use_flash_attention", default=not file.flag("use_legacy", default=True)):
        message = f"context_parallel is {degree}, which MindFormers runs only with flash attention"
        file.error("conflicting-keys", key, message, f"set {MODEL}.use_flash_attention to true")
    algorithm = context_parallel_algo(file)
    ways = degree * job.degree("model_parallel")
    if algorithm == "ulysses_cp":
        names = ("n_kv_heads", "multi_query_group_num", "num_heads", "num_attention_heads")
        heads = next(filter(None, (file.get(f"{MODEL}.{name}", positive, None) for name in names)), ways)
        if ways > heads:
            message = f"ulysses_cp splits {heads} attention heads over context_parallel x model_parallel = {ways} ranks"
            file.error("indivisible-degree", key, message, f"keep that product at most {heads}, or use colossalai_cp")
    inner_key = "parallel_config.ulysses_degree_in_cp"
    if algorithm == "hybrid_cp":
        inner = file.count(inner_key)
        if degree % inner:
            message = f"ulysses_degree_in_cp ({inner}) does not divide context_parallel ({degree})"
            file.error("indivisible-degree", inner_key, message, f"set it to a divisor of {degree}")
