"""Fit the degrees of parallelism to a job's ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NoReturn, cast

from distcore.config.batch import nearest_multiples
from distcore.config.parallel import ParallelConfig
from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.plan.layout import Layout
from distcore.plan.resolved import Plan, ResolvedParallelConfig

_DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel")


def ranks_per_model(parallel: ParallelConfig) -> int:
    """The number of ranks that hold one copy of the model."""
    return parallel.model_parallel * parallel.pipeline_stage * parallel.context_parallel


def fit_degrees(
    cls: type[ParallelConfig], given: ParallelConfig, world: int, source: str
) -> tuple[ResolvedParallelConfig, Layout]:
    """Resolve every ``auto``, and arrange the ranks in the backend's order."""
    per_model = ranks_per_model(given)
    data = max(world // per_model, 1) if given.data_parallel == "auto" else given.data_parallel
    if world % (data * per_model) or (world != data * per_model and "repeat" not in cls.axis_order):
        _refuse_degrees(given, world, source)
    automatic_shard = data if given.zero_stage else 1
    shard = automatic_shard if given.shard_size == "auto" else given.shard_size
    findings = []
    if shard > 1 and not given.zero_stage:
        message = f"shard_size is {shard}, but zero_stage 0 shards nothing"
        findings.append(
            Finding.error("conflicting-keys", "parallel.shard_size", message, "set zero_stage, or remove it")
        )
    for key, size, whole, name in (
        ("shard_size", shard, data, "data_parallel"),
        ("expert_parallel", given.expert_parallel, world // given.pipeline_stage, "world / pipeline_stage"),
    ):
        if whole % size:
            hint = f"set {key} to {_nearest_divisors(whole, size)}"
            message = f"{key} ({size}) does not divide {name} ({whole})"
            findings.append(Finding.error("indivisible-degree", f"parallel.{key}", message, hint))
    if findings:
        raise ConfigError(findings)
    sizes = {
        "pipeline": given.pipeline_stage,
        "replicate": data // shard,
        "shard": shard,
        "context": given.context_parallel,
        "model": given.model_parallel,
        "repeat": world // (data * per_model),
    }
    parallel = cls(**given.to_dict() | {"data_parallel": data, "shard_size": shard})
    return cast(ResolvedParallelConfig, parallel), Layout._arrange(cls.axis_order, sizes)


def _refuse_degrees(given: ParallelConfig, world: int, source: str) -> NoReturn:
    per_model = ranks_per_model(given)
    equation = " x ".join(f"{name} ({getattr(given, name)})" for name in _DEGREES)
    message = f"the world of {world} ranks ({source}) is not {equation}"
    if given.data_parallel == "auto":
        key = next(name for name in _DEGREES[1:] if getattr(given, name) > 1)
        message = f"{message}: it is not a multiple of {per_model}"
        hint = f"use {nearest_multiples(world, per_model)} ranks"
    else:
        key = "data_parallel"
        product = given.data_parallel * per_model
        message = f"{message} = {product}"
        hint = f"use {product} ranks"
        if world % per_model == 0:
            hint += f", or set data_parallel to {world // per_model}"
    raise ConfigError.of(f"parallel.{key}", message, hint, code="world-mismatch")


def _nearest_divisors(whole: int, near: int) -> str:
    small = [divisor for divisor in range(1, math.isqrt(whole) + 1) if whole % divisor == 0]
    divisors = small + [whole // divisor for divisor in small]
    below = max(divisor for divisor in divisors if divisor < near)
    above = [divisor for divisor in divisors if divisor > near]
    return f"{below} or {min(above)}" if above else str(below)


def slow_layouts(plan: Plan) -> Iterator[Finding]:
    """Warn about layouts that are valid but slow."""
    parallel = plan.parallel
    procs = plan.resources.procs_per_node
    span = plan.layout._stride("model") * parallel.model_parallel
    if parallel.model_parallel > 1 and procs and procs % span and plan.world_source != "smallest":
        message = (
            f"tensor-parallel groups of {parallel.model_parallel} cross nodes of {procs} ranks, "
            "so every layer waits for the network"
        )
        hint = f"set model_parallel to {math.gcd(procs, parallel.model_parallel)}, and use pipeline stages or sharding"
        yield Finding.warning("tensor-parallel-across-nodes", "parallel.model_parallel", message, hint)
    idle = parallel.pipeline_stage - 1
    busy = parallel.micro_batch_num
    if idle * 2 > busy:
        message = (
            f"with {parallel.pipeline_stage} stages and {busy} micro-batches, "
            f"each stage idles for {idle / busy:.0%} of the time that it computes"
        )
        hint = f"set micro_batch_num to at least {idle * 2}; {parallel.pipeline_stage * 4} is usual"
        yield Finding.warning("pipeline-bubble", "parallel.micro_batch_num", message, hint)
