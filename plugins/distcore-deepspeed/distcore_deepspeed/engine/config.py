"""The config dict for the Engine, which runs the loop itself."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NoReturn

import distcore
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.build import batch_terms
from distcore_deepspeed.config.settings import ZERO, look_up

#: Keys that replace the Engine's loop, or the checkpoints that it writes.
_OWN_LOOPS = (
    *(f"{ZERO}.zenflow", f"{ZERO}.reflow", f"{ZERO}.offload_optimizer.super_offload", f"{ZERO}.elastic_checkpoint"),
    *("compile.deepcompile", "hybrid_engine.enabled", "expert_parallel.enabled", "autotuning.enabled"),
    *("checkpoint.load_universal", "checkpoint.use_node_local_storage", "checkpoint.writer"),
)


def refuse(key: str, message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError.of(key, message, hint, code="unsupported-setting")


def engine_config(plan: distcore.Plan, given: dict[str, Any]) -> dict[str, Any]:
    """A copy of ``given`` that the Engine can apply, with the plan's values in place of "auto"."""
    config = copy.deepcopy(given)
    direct = "remove it, or pass strategy.native to deepspeed.initialize"
    for key in _OWN_LOOPS:
        if look_up(config, key) not in (None, False):
            refuse(f"deepspeed.config.{key}", f"the Engine cannot apply {key}", direct)
    if look_up(config, f"{ZERO}.compute_grad_norm") is False:
        refuse(f"deepspeed.config.{ZERO}.compute_grad_norm", "the Engine reports grad_norm", direct)
    if config.get("gradient_allreduce_op", "mean") == "sum":
        refuse("deepspeed.config.gradient_allreduce_op", "the Engine weighs each rank's gradient itself", direct)
    if config.pop("optimizer", None) is not None:
        _warn("deepspeed.config.optimizer is not applied, since make_optimizer returns the optimizer")
    if plan.parallel.zero_stage < 2 and config[ZERO].pop("overlap_comm", None) is True:
        _warn(f"deepspeed.config.{ZERO}.overlap_comm is not applied by the Engine below ZeRO stage 2")
    unset = list(settings.automatic_keys(config.get("scheduler", {})))
    if unset:
        refuse(f"deepspeed.config.scheduler.{unset[0]}", 'only the Trainer fills in "auto"', "give it a value")
    for key in list(settings.automatic_keys(config)):
        block, _, name = key.rpartition(".")
        holder = look_up(config, block) if block else config
        del holder[name]
    terms = batch_terms(plan) | {"micro_size": plan.batch.micro_size or 1}
    config |= {settings.BATCH_KEYS[name]: value for name, value in terms.items()}
    config["gradient_clipping"] = plan.gradient_clipping or 0.0
    config[ZERO]["stage"] = plan.parallel.zero_stage
    # With this switched off, any number of backward passes may come before a step.
    config["managed_gradient_accumulation"] = plan.parallel.pipeline_stage > 1
    return config


def inference_config(config: dict[str, Any]) -> dict[str, Any]:
    """With no optimizer there is nothing for stages 1 and 2 to shard, and nothing to schedule."""
    zero = {key: value for key, value in config[ZERO].items() if key not in ("offload_optimizer", "cpu_offload")}
    config = {key: value for key, value in config.items() if key != "scheduler"}
    return config | {ZERO: zero if zero["stage"] == 3 else {"stage": 0}}


def _warn(message: str) -> None:
    warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
