"""What MindSpore cannot do with a plan. None of these checks imports MindSpore."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import distcore
from distcore_mindspore.keywords import REPLICATED, SHARDED, context_keywords, parallel_mode, passes_per_step

if TYPE_CHECKING:
    from distcore_mindspore.options import MindSporeOptions

    Plan = distcore.Plan[MindSporeOptions]

MODEL_DEGREES = ("model_parallel", "pipeline_stage", "context_parallel", "expert_parallel")
TARGETS = {"cpu": "CPU", "gpu": "GPU", "npu": "Ascend"}
_USE_SHARDED = "use the strategy semi_auto_parallel"


def check(plan: Plan) -> Iterator[distcore.Finding]:
    yield from _check_degrees(plan)
    yield from _check_inputs(plan)
    yield from _check_schedule(plan)
    yield from _check_optimizer_sharding(plan)
    if plan.resources.accelerator not in ("auto", *TARGETS):
        message = f"MindSpore has no {plan.resources.accelerator} device"
        yield distcore.Finding.error("unsupported-setting", "resources.accelerator", message, "use cpu, gpu or npu")
    # Such a plan can still be described, and its keywords built, on a machine that cannot run it.
    for finding in runtime_limits(plan, TARGETS.get(plan.resources.accelerator), plan.options.mode):
        yield replace(finding, severity="warning", message=f"{finding.message}; setup() will refuse it")
    if not plan.options.manual_parallel:
        for finding in prepare_limits(plan):
            yield replace(finding, severity="warning", message=f"{finding.message}; prepare() will refuse it")


def prepare_limits(plan: Plan) -> Iterator[distcore.Finding]:
    """What ``prepare()`` cannot build, though a training step of the script's own may do it."""
    if plan.options.manual_parallel and plan.world_size > 1:
        message = "with manual_parallel, only the model knows which ranks share a gradient"
        hint = f"build the training step yourself, or {_USE_SHARDED}"
        yield distcore.Finding.error("unsupported-setting", "mindspore.manual_parallel", message, hint)
    passes = passes_per_step(plan)
    if plan.precision == "fp16" and passes > 1:
        message = f"MindSpore's loss scaling for fp16 does not work across {passes} micro-batches"
        yield distcore.Finding.error("unsupported-setting", "precision", message, "use bf16")


def engine_limits(plan: Plan) -> Iterator[distcore.Finding]:
    """The Engine needs the whole model and the whole optimizer on every rank."""
    hint = "use prepare(), or the strategy data_parallel with nothing sharded"
    if parallel_mode(plan) in SHARDED:
        message = f"MindSpore has no Engine under {plan.strategy}, where one compiled graph must hold the whole step"
        yield distcore.Finding.error("no-engine", "strategy", message, hint)
    elif plan.options.manual_parallel and plan.world_size > 1:
        message = "MindSpore has no Engine with manual_parallel, where only the model knows which ranks share a weight"
        yield distcore.Finding.error("no-engine", "mindspore.manual_parallel", message, "write the step yourself")
    elif plan.parallel.optimizer_shard and not plan.options.manual_parallel:
        message = "MindSpore has no Engine for a sharded optimizer"
        yield distcore.Finding.error("no-engine", "parallel.zero_stage", message, hint)
    elif plan.options.gradients_mean is False and plan.world_size > 1:
        message = "the Engine averages the ranks' gradients, and gradients_mean: false asks for their sum"
        hint = f"set it to true, and with SGD multiply the learning rate by {plan.world_size}; or use prepare()"
        yield distcore.Finding.error("unsupported-setting", "mindspore.gradients_mean", message, hint)


def runtime_limits(plan: Plan, target: str | None, mode: str | None) -> Iterator[distcore.Finding]:
    """What cannot run on this kind of device in this execution mode. Either is None where it is not known yet."""
    if parallel_mode(plan) in SHARDED and target == "CPU":
        message = f"{plan.strategy} cannot execute on a CPU: MindSpore splits a model only on Ascend and GPU devices"
        hint = "run it on such devices, or use the strategy data_parallel"
        yield distcore.Finding.error("unsupported-device", "resources.accelerator", message, hint)
    if parallel_mode(plan) in SHARDED and mode == "pynative":
        message = f"PyNative mode ignores {plan.strategy}, and would train with nothing sharded"
        yield distcore.Finding.error("needs-graph-mode", "mindspore.mode", message, "set mindspore.mode to graph")
    if parallel_mode(plan) in REPLICATED and plan.parallel.optimizer_shard and target not in (None, "Ascend"):
        message = f"under {plan.strategy}, MindSpore shards the optimizer only on Ascend, not on a {target}"
        hint = f"set zero_stage to 0, or on GPUs {_USE_SHARDED}"
        yield distcore.Finding.error("unsupported-device", "parallel.zero_stage", message, hint)
    if plan.collective_timeout is not None and target == "GPU":
        message = "MindSpore has no time limit for NCCL's collectives"
        hint = "remove it, and pass --hang-timeout to distcore run"
        yield distcore.Finding.error("unsupported-device", "collective_timeout", message, hint)
    if plan.precision != "fp32" and target == "CPU":
        message = f"MindSpore cannot train in {plan.precision} on a CPU"
        yield distcore.Finding.error("unsupported-device", "precision", message, "set precision to fp32")


def _check_degrees(plan: Plan) -> Iterator[distcore.Finding]:
    parallel = plan.parallel
    options = plan.options
    repeats = plan.layout.size("repeat")
    if options.manual_parallel and plan.strategy != "stand_alone":
        message = f"with manual_parallel the model splits itself, but under {plan.strategy} MindSpore splits it"
        hint = "remove it, or use the strategy stand_alone"
        yield distcore.Finding.error("preset-conflict", "mindspore.manual_parallel", message, hint)
    elif parallel_mode(plan) not in SHARDED and not options.manual_parallel:
        for name in MODEL_DEGREES:
            degree = getattr(parallel, name)
            if degree > 1:
                message = f"{name} is {degree}, but the preset {plan.strategy!r} does not split the model"
                hint = f"remove {name}, or {_USE_SHARDED}"
                yield distcore.Finding.error("preset-conflict", f"parallel.{name}", message, hint)
        if plan.strategy == "stand_alone" and plan.layout.size("data") * repeats > 1:
            message = f"under 'stand_alone', each of the {plan.world_size} ranks would train a model of its own"
            yield distcore.Finding.error("preset-conflict", "strategy", message, "use data_parallel, or one rank")
    if repeats > 1 and not options.allow_repeats:
        used = plan.world_size // repeats
        message = f"the degrees use {used} of the {plan.world_size} devices, and this job must use all of them"
        hint = f"use {used} ranks, or set data_parallel to {plan.layout.size('data') * repeats}"
        yield distcore.Finding.error("world-mismatch", "parallel.data_parallel", message, hint)


def _check_inputs(plan: Plan) -> Iterator[distcore.Finding]:
    options = plan.options
    key = "mindspore.dataset_strategy"
    split = options.dataset_strategy
    if parallel_mode(plan) not in SHARDED:
        for name in ("full_batch", "dataset_strategy"):
            if getattr(options, name) not in (None, False, "data_parallel"):
                message = f"{name} is for the sharded modes, and {plan.strategy} would ignore it"
                yield distcore.Finding.error("preset-conflict", f"mindspore.{name}", message, f"remove {name}")
    elif split is not None and options.full_batch not in (None, split == "full_batch"):
        message = f"dataset_strategy contradicts full_batch: {str(options.full_batch).lower()}"
        yield distcore.Finding.error("conflicting-keys", key, message, "remove one of them")
    elif isinstance(split, tuple) and split[0][0] != plan.layout.size("data"):
        data = plan.layout.size("data")
        message = f"dataset_strategy cuts the batch into {split[0][0]} parts, but data_parallel is {data}"
        yield distcore.Finding.error("conflicting-keys", key, message, f"begin each of its lists with {data}")
    if options.parameter_broadcast and parallel_mode(plan) not in REPLICATED:
        message = f"MindSpore does not broadcast parameters under {plan.strategy}"
        yield distcore.Finding.error("preset-conflict", "mindspore.parameter_broadcast", message, "remove it")


def _check_schedule(plan: Plan) -> Iterator[distcore.Finding]:
    schedule = plan.options.pipeline_config
    if schedule is None:
        return
    key = "mindspore.pipeline_config.pipeline_scheduler"
    name = schedule.pipeline_scheduler
    stages = plan.parallel.pipeline_stage
    if name != "1f1b" and not schedule.pipeline_interleave:
        message = f"the scheduler {name} needs an interleaved pipeline"
        yield distcore.Finding.error("conflicting-keys", key, message, "set pipeline_interleave to true, or use 1f1b")
    if name == "zero_bubble_v" and stages < 2:
        message = "the scheduler zero_bubble_v needs a pipeline"
        yield distcore.Finding.error("conflicting-keys", key, message, "set pipeline_stage to at least 2")
    elif name == "zero_bubble_v" and plan.parallel.micro_batch_num < 2 * stages:
        message = f"zero_bubble_v needs 2 x {stages} micro-batches, not {plan.parallel.micro_batch_num}"
        hint = f"set micro_batch_num to at least {2 * stages}"
        yield distcore.Finding.error("too-few-micro-batches", "parallel.micro_batch_num", message, hint)


def _check_optimizer_sharding(plan: Plan) -> Iterator[distcore.Finding]:
    parallel = plan.parallel
    size = context_keywords(plan, None).get("parallel_optimizer_config", {}).get("optimizer_weight_shard_size")
    if plan.is_set("parallel.shard_size") and size not in (None, parallel.shard_size):
        key = "mindspore.parallel_optimizer_config.optimizer_weight_shard_size"
        message = f"optimizer_weight_shard_size is {size}, but parallel.shard_size is {parallel.shard_size}"
        yield distcore.Finding.error("conflicting-keys", key, message, "remove one of them")
    if not parallel.optimizer_shard or parallel_mode(plan) in SHARDED or plan.options.manual_parallel:
        return
    if parallel_mode(plan) != "data_parallel" or parallel.zero_stage > 1:
        message = f"zero_stage is {parallel.zero_stage}, which the preset {plan.strategy!r} cannot apply"
        yield distcore.Finding.error("preset-conflict", "parallel.zero_stage", message, _USE_SHARDED)
    elif parallel.shard_size != parallel.data_parallel:
        message = f"shard_size is {parallel.shard_size}, but the preset 'data_parallel' shards over every rank"
        yield distcore.Finding.error("preset-conflict", "parallel.shard_size", message, _USE_SHARDED)
