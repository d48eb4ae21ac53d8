"""The schema with ``parallel_config`` and ``parallel``, resolved as MindFormers 2.1's template and trainer do."""

from __future__ import annotations

import math

import distcore
from distcore_mindspore.mindformers import context, rules
from distcore_mindspore.mindformers.file import MODEL, File, one_of
from distcore_mindspore.mindformers.job import DEGREES, Job

_MODE_NAMES = {
    "0": "data_parallel",
    "1": "semi_auto_parallel",
    "2": "auto_parallel",
    "3": "hybrid_parallel",
    **{name.upper(): name for name in ("data_parallel", "semi_auto_parallel", "auto_parallel", "hybrid_parallel")},
    "STAND_ALONE": "stand_alone",
    "MANUAL_PARALLEL": "stand_alone",
}
_RUN_MODES = {name: name for name in ("train", "finetune", "eval", "predict", "predict_with_train_model")}
_EXECUTION = {"0": "graph", "1": "pynative", "GRAPH_MODE": "graph", "PYNATIVE_MODE": "pynative"}
#: The keys of ``parallel_config`` that only MindFormers' own layers read, with their defaults.
_MODEL_KEYS = {
    "use_seq_parallel": False,
    "vocab_emb_dp": True,
    "gradient_aggregation_group": 4,
    "seq_split_num": 1,
    "context_parallel_algo": "colossalai_cp",
    "ulysses_degree_in_cp": 1,
    "mem_coeff": 0.1,
}
_RUNNER_KEYS = (
    "batch_size",
    "epochs",
    "sink_mode",
    "sink_size",
    "gradient_accumulation_steps",
    "num_classes",
    "stop_step",
)


def translate(file: File) -> None:
    file.section("parallel_config", (*DEGREES, "micro_batch_num", "optimizer_shard", *_MODEL_KEYS))
    file.section("runner_config", _RUNNER_KEYS)
    job = _resolve(file)
    file.set("strategy", job.mode, "parallel.parallel_mode" if job.is_parallel else "use_parallel")
    file.set("mindspore.mode", file.get("context.mode", one_of(_EXECUTION), "graph"), "context.mode")
    file.set_device_and_precision(f"{MODEL}.compute_dtype")
    for name, degree in job.degrees.items():
        file.set(f"parallel.{name}", degree, f"parallel_config.{name}")
    if job.mode in ("semi_auto_parallel", "stand_alone"):  # MindFormers then requires that every device is used
        file.set("mindspore.allow_repeats", False, "parallel_config")
    if job.is_parallel and job.mode == "stand_alone":
        file.set("mindspore.manual_parallel", True, "parallel.parallel_mode")
    _set_batch(file, job)
    _set_clipping(file, job)
    not_applied = context.translate(file, job) if job.is_parallel else []
    file.warn_not_applied([*_model_settings(file, job), *not_applied])
    rules.check(file, job)


def _resolve(file: File) -> Job:
    run_mode = file.get("run_mode", one_of(_RUN_MODES), "train")
    mode = _parallel_mode(file)
    given = {name: file.count(f"parallel_config.{name}") for name in DEGREES}
    is_parallel = file.flag("use_parallel") or not file.is_readable("use_parallel")
    degrees: dict[str, int | None] = dict(given)
    reason = f"{mode} mode does not split the model"
    if not is_parallel:
        mode = "stand_alone"
        degrees = dict.fromkeys(DEGREES, 1)
        reason = "use_parallel is not true, unless its command line says so"
    elif mode == "stand_alone" and run_mode == "predict":
        degrees["context_parallel"] = 1
        reason = "its inference layers do not split sequences"
    elif mode == "stand_alone":  # the degrees must match the device count, and each device then trains a whole copy
        copies = math.prod(given[name] for name in ("data_parallel", "model_parallel", "pipeline_stage"))
        degrees = {**dict.fromkeys(DEGREES, 1), "data_parallel": copies}
    elif mode in ("data_parallel", "hybrid_parallel"):
        degrees = {**dict.fromkeys(DEGREES, 1), "data_parallel": None}
        if given["data_parallel"] > 1:
            message = f"data_parallel is {given['data_parallel']}, but in {mode} mode MindFormers uses every device"
            file.warn("overridden-value", "parallel_config.data_parallel", message, "size the job with --nodes and -n")
    for name in DEGREES:
        if name != "data_parallel" or not is_parallel:
            file.warn_if_overridden(f"parallel_config.{name}", given[name], degrees[name], reason)
    return Job(run_mode=run_mode, mode=mode, is_parallel=is_parallel, degrees=degrees, reason=reason)


def _parallel_mode(file: File) -> str:
    key = "parallel.parallel_mode"
    mode = file.get(key, one_of(_MODE_NAMES), "semi_auto_parallel")
    written = file.raw(key)
    if isinstance(written, str) and file.is_readable(key) and written.strip() not in _MODE_NAMES:
        message = "MindFormers itself reads a mode's name only in capitals"
        file.warn("invalid-value", key, message, f"write {written.strip().upper()}")
    return mode


def _set_batch(file: File, job: Job) -> None:
    """The global batch is batch_size x interleave x (micro-batches in a pipeline, else accumulation) x data."""
    size_key = "runner_config.batch_size"
    steps_key = "runner_config.gradient_accumulation_steps"
    micro_key = "parallel_config.micro_batch_num"
    interleave_key = "micro_batch_interleave_num"
    size, steps, micro, interleave = map(file.count, (size_key, steps_key, micro_key, interleave_key))
    if job.stages == 1:
        file.warn_if_overridden(micro_key, micro, 1, "there is no pipeline")
    elif file.is_readable(micro_key) and (job.run_mode != "predict" or micro >= job.stages):
        file.set("parallel.micro_batch_num", micro, micro_key)
    if not job.is_sharded:
        file.warn_if_overridden(steps_key, steps, 1, "it accumulates only in the semi-auto and auto modes")
        file.warn_if_overridden(interleave_key, interleave, 1, "it interleaves only in the semi-auto and auto modes")
        steps = interleave = 1
    elif job.stages > 1:
        file.warn_if_overridden(steps_key, steps, 1, "in a pipeline, micro_batch_num takes its place")
        steps = 1
    if job.run_mode != "predict" or file.raw(size_key) is not None:
        file.set("batch.micro_size", size * interleave, size_key)
        file.set("batch.accumulation", steps, steps_key)


def _set_clipping(file: File, job: Job) -> None:
    if not job.is_training:
        return
    # MindFormers' default wrapper clips, as does its wrapper for micro-batches. A wrapper that the file names does not.
    has_micro_batches = job.is_sharded and max(job.stages, file.count("runner_config.gradient_accumulation_steps")) > 1
    if file.flag("runner_wrapper.use_clip_grad", default=has_micro_batches or not file.raw("runner_wrapper")):
        key = "runner_wrapper.max_grad_norm"
        file.set("gradient_clipping", file.get(key, distcore.as_number, 1.0), key)


def _model_settings(file: File, job: Job) -> list[str]:
    values: dict[str, object] = {}
    for name, default in _MODEL_KEYS.items():
        key = f"parallel_config.{name}"
        if isinstance(default, bool):
            values[name] = file.flag(key, default)
        elif isinstance(default, str):
            values[name] = rules.context_parallel_algo(file)
        else:
            values[name] = file.get(key, distcore.as_number, default)
    overridden = {}
    if job.stages > 1:
        overridden["vocab_emb_dp"] = "a pipeline splits the embedding"
    if not job.is_sharded and job.run_mode != "predict":
        overridden["use_seq_parallel"] = job.reason
    for name, reason in overridden.items():
        file.warn_if_overridden(f"parallel_config.{name}", values[name], False, reason)
    if not job.is_parallel:
        return []
    names = [name for name, default in _MODEL_KEYS.items() if values[name] != default and name not in overridden]
    interleave = (
        ["micro_batch_interleave_num"] if job.is_sharded and file.count("micro_batch_interleave_num") > 1 else []
    )
    return [*(f"parallel_config.{name}" for name in names), *interleave]
