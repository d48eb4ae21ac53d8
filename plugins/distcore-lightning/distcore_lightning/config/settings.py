"""A plan's settings as Lightning's keywords."""

from __future__ import annotations

import os
from typing import Any

import distcore

_PRECISION = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


def precision(plan: distcore.Plan) -> str | None:
    """Lightning's name for the config's precision, or None where the config leaves it to the script."""
    return _PRECISION[plan.precision] if plan.is_set("precision") else None


def torch_options(plan: distcore.Plan) -> dict[str, Any]:
    """The keys of the ``torch`` section that the config sets."""
    options = plan.sections.get("torch")
    return {} if options is None else dict(options.model_dump(mode="json", exclude_unset=True))


def loop_keywords(plan: distcore.Plan) -> dict[str, Any]:
    """The Trainer's keywords for accumulation and clipping, where the config sets them."""
    keywords: dict[str, Any] = {}
    if plan.is_set("batch.accumulation") or (plan.is_set("batch.global_size") and plan.is_set("batch.micro_size")):
        keywords["accumulate_grad_batches"] = plan.batch.accumulation
    if plan.gradient_clipping is not None:
        keywords["gradient_clip_val"] = plan.gradient_clipping
    return keywords


def placement_keywords(plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> dict[str, Any]:
    """The keywords that a Trainer and Fabric share."""
    devices, nodes = devices_and_nodes(plan, environment)
    keywords = {"accelerator": plan.resources.accelerator, "devices": devices, "num_nodes": nodes}
    if precision(plan) is not None:
        keywords["precision"] = precision(plan)
    return keywords


def devices_and_nodes(plan: distcore.Plan, environment: distcore.ClusterEnvironment) -> tuple[int, int]:
    """The ranks on this node, and the nodes. If the launcher reports neither, each rank counts as a node."""
    procs = plan.resources.procs_per_node
    if not environment.creates_processes_externally:
        return procs or 1, plan.resources.nodes or 1
    is_one_machine = environment.main_address in ("127.0.0.1", "localhost", "::1")
    procs = environment.local_world_size or procs or (plan.world_size if is_one_machine else 1)
    return procs, plan.resources.nodes or -(-plan.world_size // procs)


def node_rank(environment: distcore.ClusterEnvironment, nodes: int) -> int | None:
    """The node of a process that was not launched: from the cluster, or else from Lightning's NODE_RANK."""
    if nodes == 1:
        return 0
    if environment.num_nodes == nodes:
        return environment.node_rank
    return distcore.Variables(os.environ).integer("node_rank", "NODE_RANK")


def deepspeed_config(plan: distcore.Plan) -> dict[str, Any]:
    """DeepSpeed's config, without the batch sizes that Lightning must write itself."""
    import distcore_deepspeed

    config = dict(distcore_deepspeed.build_config(plan))
    config.pop("train_batch_size", None)
    config.pop("gradient_accumulation_steps", None)
    if plan.batch.micro_size is None:
        config.pop("train_micro_batch_size_per_gpu", None)
    # "auto" is for Hugging Face's Trainer. Lightning fills in these keys too, and DeepSpeed has defaults for ZeRO.
    if config["gradient_clipping"] == "auto":
        config["gradient_clipping"] = 0.0
    for section in config.keys() & {"fp16", "bf16", "zero_optimization"}:
        config[section] = {key: value for key, value in config[section].items() if value != "auto"}
    if config.get("train_micro_batch_size_per_gpu") == "auto":
        config["train_micro_batch_size_per_gpu"] = plan.batch.micro_size
    return config


def conflict(key: str, configured: object, keyword: str, given: object) -> distcore.ConfigError:
    """The error for a script that gives Lightning a value that contradicts the config."""
    message = f"the config means {configured}, but the script gives Lightning {keyword}={given!r}"
    hint = f"leave {keyword} to trainer_kwargs() or fabric_kwargs(), or change {key}"
    return distcore.ConfigError(distcore.Finding.error("script-conflict", key, message, hint))
