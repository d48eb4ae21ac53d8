"""How many ranks a job has, and whether the degrees fit them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NoReturn, cast

from distcore.cluster.environment import ClusterEnvironment
from distcore.config.batch import implied_data_parallel, nearest_multiples
from distcore.config.job import Config, Resources
from distcore.config.parallel import ParallelConfig
from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.plan.layout import Layout
from distcore.plan.resolved import Plan, ResolvedParallelConfig, WorldSource

MAX_WORLD = 1_048_576
_DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel")


def _refuse(code: str, key: str, message: str, hint: str) -> NoReturn:
    raise ConfigError.of(key, message, hint, code=code)


def _ranks_per_model(parallel: ParallelConfig) -> int:
    """The number of ranks that hold one copy of the model."""
    return parallel.model_parallel * parallel.pipeline_stage * parallel.context_parallel


def find_world(config: Config, launched: ClusterEnvironment | None) -> tuple[int, WorldSource, Resources]:
    """The world's size, what it was taken from, and the resources with their counts filled in."""
    world, source = _world_size(config, launched)
    resources = config.resources
    if world > MAX_WORLD:
        key = {"launched": "", "resources": "resources", "batch": "batch"}.get(source, "parallel")
        message = f"a world of {world:,} ranks is above the limit of {MAX_WORLD:,}"
        _refuse("world-too-large", key, message, "check the degrees, nodes and procs_per_node for a typo")
    if launched is not None:
        _require_same_resources(resources, launched)
        nodes, procs = _launched_shape(resources, launched)
    else:
        nodes = resources.nodes or 1
        if world % nodes:
            message = f"the world of {world} ranks, from the {source}, does not split evenly over {nodes} nodes"
            _refuse("world-mismatch", "resources.nodes", message, f"set nodes to a divisor of {world}")
        procs = world // nodes
    return world, source, resources.replace(nodes=nodes, procs_per_node=procs)


def _launched_shape(resources: Resources, launched: ClusterEnvironment) -> tuple[int | None, int | None]:
    """The nodes and the workers on each. A count is None if it is unknown, or differs between nodes."""
    world = launched.world_size
    nodes = launched.num_nodes or resources.nodes
    procs = launched.local_world_size or resources.procs_per_node
    if nodes and not procs:
        procs = world // nodes
    elif procs and not nodes and world % procs == 0:
        nodes = world // procs
    if nodes and procs and nodes * procs == world:
        return nodes, procs
    return nodes, None


def _world_size(config: Config, launched: ClusterEnvironment | None) -> tuple[int, WorldSource]:
    parallel = config.parallel
    resources = config.resources
    per_model = _ranks_per_model(config.parallel)
    if launched is not None:
        return launched.world_size, "launched"
    if resources.procs_per_node:
        return resources.procs_per_node * (resources.nodes or 1), "resources"
    if parallel.data_parallel != "auto":
        return parallel.data_parallel * per_model, "degrees"
    degree = implied_data_parallel(config.batch, parallel.micro_batch_num)
    if degree:
        return degree * per_model, "batch"
    # Every world that fits is a multiple of this one, so sizes that fail here would fail in any world.
    shard = 1 if parallel.shard_size == "auto" else parallel.shard_size
    smallest = math.lcm(per_model * shard, parallel.expert_parallel * parallel.pipeline_stage, resources.nodes or 1)
    return smallest, "smallest"


def _require_same_resources(resources: Resources, launched: ClusterEnvironment) -> None:
    world = launched.world_size
    nodes = resources.nodes
    procs = resources.procs_per_node
    known_nodes = nodes or launched.num_nodes
    nodes_differ = nodes and (launched.num_nodes or nodes) != nodes
    procs_differ = procs and (
        (launched.local_world_size or procs) != procs
        or (procs * known_nodes != world if known_nodes else world % procs)
    )
    if nodes_differ or procs_differ:
        asked = " and ".join(f"{key}={value}" for key, value in (("nodes", nodes), ("procs_per_node", procs)) if value)
        if nodes and procs:
            asked += f", a world of {nodes * procs}"
        message = f"{launched.name} launched {world} ranks on {launched.num_nodes or 'some'} node(s)"
        if "world_size" in launched.sources:
            message += f" ({launched.sources['world_size']})"
        key = "resources.nodes" if nodes_differ else "resources.procs_per_node"
        _refuse("world-mismatch", key, f"{message}, but the config asks for {asked}", f"launch that, or remove {key}")


def fit_degrees(
    cls: type[ParallelConfig], given: ParallelConfig, world: int, source: str
) -> tuple[ResolvedParallelConfig, Layout]:
    """Resolve every ``auto``, and arrange the ranks in the backend's order."""
    per_model = _ranks_per_model(given)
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
    per_model = _ranks_per_model(given)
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
    _refuse("world-mismatch", f"parallel.{key}", message, hint)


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
