"""A Plan as DeepSpeed's config dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.keys import read_keys
from distcore_deepspeed.config.secrets import map_secrets
from distcore_deepspeed.config.settings import AUTO, BATCH_KEYS, ZERO, look_up, put

#: Lightning's names for DeepSpeed's modes, with the keys that each implies.
PRESETS: Mapping[str, Mapping[str, Any]] = {
    name: {"parallel.zero_stage": stage, "parallel.offload": offload}
    for name, stage, offload in (
        ("deepspeed", 2, "none"),
        ("deepspeed_stage_1", 1, "none"),
        ("deepspeed_stage_2", 2, "none"),
        ("deepspeed_stage_2_offload", 2, "cpu"),
        ("deepspeed_stage_3", 3, "none"),
        ("deepspeed_stage_3_offload", 3, "cpu"),
        ("deepspeed_stage_3_offload_nvme", 3, "nvme"),
    )
}
DEFAULT_NVME_PATH = "/local_nvme"
#: Elements in each of five page-locked buffers. DeepSpeed's own 1e8 locks 2 GB on every rank.
NVME_BUFFER_SIZE = 2**24


def given_config(plan: distcore.Plan) -> tuple[dict[str, Any], list[distcore.Finding]]:
    """A copy of ``deepspeed.config``, and what is wrong with its keys."""
    options = plan.sections.get("deepspeed")
    return read_keys(map_secrets(options.config, is_revealed=True) if options else {})


def build_config(plan: distcore.Plan) -> dict[str, Any]:
    """The dict for ``deepspeed.initialize``: the plan's settings, over the keys of its ``deepspeed.config``.

    It imports no framework. ``${env:NAME}`` references are left for ``distcore.expand``, and ``"auto"`` values for
    Hugging Face's Trainer, unless the plan sets that key. It holds credentials as plain text, so pass it through
    ``hide_secrets`` before you print it.
    """
    config = given_config(plan)[0]
    _put_batch(config, plan)
    _put_precision(config, plan)
    if plan.is_set("gradient_clipping") or config.get("gradient_clipping") != AUTO:
        config["gradient_clipping"] = plan.gradient_clipping or 0.0  # left out, it means 1.0
    for name, key in settings.DEGREE_KEYS.items():
        degree = getattr(plan.parallel, name)
        if degree > 1:
            put(config, key, degree)
    if plan.is_set("parallel.zero_stage") or look_up(config, f"{ZERO}.stage") != AUTO:
        put(config, f"{ZERO}.stage", plan.parallel.zero_stage)
    if plan.parallel.zero_stage:
        config.setdefault("zero_allow_untested_optimizer", True)
    if plan.parallel.offload != "none":
        _put_offload(config, plan)
    return config


def batch_terms(plan: distcore.Plan) -> dict[str, int | None]:
    """DeepSpeed's three terms.

    It counts every micro-batch of a pipeline as a step of accumulation, and a sample once on each rank of a
    tensor-parallel group.
    """
    batch = plan.batch
    return {
        "global_size": batch.global_size and batch.global_size * plan.parallel.model_parallel,
        "micro_size": batch.micro_size,
        "accumulation": (batch.accumulation or 1) * plan.parallel.micro_batch_num,
    }


def _put_batch(config: dict[str, Any], plan: distcore.Plan) -> None:
    terms = batch_terms(plan)
    if any(config.get(key) == AUTO for key in BATCH_KEYS.values()):
        terms = {name: value for name, value in terms.items() if plan.is_set(f"batch.{name}")}
    elif plan.batch.micro_size is None:
        terms["micro_size"] = 1  # DeepSpeed insists on a size, which only its own loader and its reports use
    config.update({BATCH_KEYS[name]: value for name, value in terms.items() if value is not None})


def _put_precision(config: dict[str, Any], plan: distcore.Plan) -> None:
    for precision, switch in settings.precision_switches(config).items():
        given = look_up(config, switch)
        if given == AUTO and not plan.is_set("precision"):
            continue
        is_on = plan.precision == precision and (given is True or settings.autocast_precision(config) != precision)
        if is_on or switch.partition(".")[0] in config:
            put(config, switch, is_on)


def _put_offload(config: dict[str, Any], plan: distcore.Plan) -> None:
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    if not settings.offload_devices(config):
        put(config, f"{ZERO}.offload_optimizer.device", plan.parallel.offload)
        if plan.parallel.zero_stage == 3:
            put(config, f"{ZERO}.offload_param.device", plan.parallel.offload)
    path = getattr(plan.sections.get("deepspeed"), "nvme_path", None)
    for name, block in settings.nvme_blocks(config).items():
        block["nvme_path"] = path or block.get("nvme_path") or DEFAULT_NVME_PATH
        if name == "offload_param":
            block.setdefault("buffer_size", NVME_BUFFER_SIZE)
