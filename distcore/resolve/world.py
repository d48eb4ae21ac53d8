"""Work out how many ranks a job has, from its launcher or else from its config."""

from __future__ import annotations

import math

from distcore.cluster.environment import ClusterEnvironment
from distcore.config.batch import implied_data_parallel
from distcore.config.job import Config, Resources
from distcore.errors import ConfigError
from distcore.plan.resolved import WorldSource
from distcore.plan.sizing import ranks_per_model

MAX_WORLD = 1_048_576


def find_world(config: Config, launched: ClusterEnvironment | None) -> tuple[int, WorldSource, Resources]:
    """The world's size, what it was taken from, and the resources with their counts filled in."""
    world, source = _world_size(config, launched)
    resources = config.resources
    if world > MAX_WORLD:
        key = {"launched": "", "resources": "resources", "batch": "batch"}.get(source, "parallel")
        message = f"a world of {world:,} ranks is above the limit of {MAX_WORLD:,}"
        raise ConfigError.of(
            key, message, "check the degrees, nodes and procs_per_node for a typo", code="world-too-large"
        )
    if launched is not None:
        _require_same_resources(resources, launched)
        nodes, procs = _launched_shape(resources, launched)
    else:
        nodes = resources.nodes or 1
        if world % nodes:
            message = f"the world of {world} ranks, from the {source}, does not split evenly over {nodes} nodes"
            raise ConfigError.of(
                "resources.nodes", message, f"set nodes to a divisor of {world}", code="world-mismatch"
            )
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
    per_model = ranks_per_model(config.parallel)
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
        raise ConfigError.of(
            key, f"{message}, but the config asks for {asked}", f"launch that, or remove {key}", code="world-mismatch"
        )
