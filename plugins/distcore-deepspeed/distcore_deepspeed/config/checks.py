"""What DeepSpeed would refuse, ignore or misread in a Plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import distcore
from distcore import Finding
from distcore_deepspeed.config import settings
from distcore_deepspeed.config.build import batch_terms, build_config, given_config
from distcore_deepspeed.config.settings import AUTO, ZERO, look_up

SECTION = "deepspeed.config"
#: A key, a test of whether its value switches a feature on, and the ZeRO stages that have that feature.
_NEEDS_STAGE: tuple[tuple[str, Callable[[Any], bool], tuple[int, ...]], ...] = (
    (f"{ZERO}.offload_optimizer.ratio", lambda ratio: ratio < 1, (3,)),
    (f"{ZERO}.compute_grad_norm", lambda is_on: not is_on, (1, 2)),
    (f"{ZERO}.reflow", lambda block: True, (3,)),
    ("gradient_allreduce_op", lambda name: name == "sum", (0, 1, 2)),
    ("fp16.fp16_master_weights_and_grads", bool, (1, 2, 3)),
    ("bf16.bf16_master_weights_and_grads", bool, (1, 2, 3)),
    ("bf16.bf16_optimizer_states", bool, (1, 2, 3)),
)
_REMOVED_OPTIMIZERS = ("onebitadam", "onebitlamb", "zerooneadam")
_OPTIMIZERS = (
    *("adagrad", "adam", "adamw", "lamb", "lion", "muadam", "muadamw", "musgd", "muon"),
    *("adadelta", "adafactor", "adamax", "asgd", "lbfgs", "nadam", "radam", "rmsprop", "rprop", "sgd", "sparseadam"),
)
_RENAMED = {old: new for new, old in settings.OFFLOAD_BLOCKS.items()}


def check_config(plan: distcore.Plan) -> list[Finding]:
    """What is wrong with ``build_config(plan)``. It does not import DeepSpeed or probe this machine."""
    given, problems = given_config(plan)
    config = build_config(plan)
    own = [
        *problems,
        *_contradictions(plan, given),
        *_ignored_offload(plan, given),
        *_combinations(config),
        *_optimizer(config),
        *_automatic(config),
    ]
    return [*_layout(plan), *(dataclasses.replace(finding, key=f"{SECTION}.{finding.key}") for finding in own)]


def _layout(plan: distcore.Plan) -> Iterator[Finding]:
    parallel = plan.parallel
    stage = parallel.zero_stage
    offload = parallel.offload
    if parallel.pipeline_stage > 1 and stage > 1:
        message = f"DeepSpeed cannot combine {parallel.pipeline_stage} pipeline stages with ZeRO stage {stage}"
        hint = "use ZeRO stage 1 (zero_stage: 1), or remove the pipeline"
        yield Finding.error("conflicting-keys", "parallel.zero_stage", message, hint)
    if (offload == "cpu" and stage == 0) or (offload == "nvme" and stage < 3):
        message = f"DeepSpeed does not offload to {offload} at ZeRO stage {stage}"
        hint = f"set zero_stage to {'3' if offload == 'nvme' else '1, 2 or 3'}, or remove offload"
        yield Finding.error("conflicting-keys", "parallel.offload", message, hint)
    if stage and parallel.shard_size != parallel.data_parallel and plan.world_source != "smallest":
        message = f"DeepSpeed shards over all {parallel.data_parallel} data ranks, not groups of {parallel.shard_size}"
        yield Finding.error("unsupported-setting", "parallel.shard_size", message, "remove it, or use backend: torch")
    path = getattr(plan.sections.get("deepspeed"), "nvme_path", None)
    if path and offload != "nvme":
        message = f"nvme_path is not used, since parallel.offload is {offload}"
        yield Finding.warning("unused-setting", "deepspeed.nvme_path", message, "set offload to nvme, or remove it")


def _contradictions(plan: distcore.Plan, given: Mapping[str, Any]) -> Iterator[Finding]:
    """``deepspeed.config`` may repeat one of the plan's settings, but not with another value."""
    parallel = plan.parallel
    owned: list[tuple[str, str, Any]] = [
        *((settings.BATCH_KEYS[name], f"batch.{name}", value) for name, value in batch_terms(plan).items()),
        *((key, f"parallel.{name}", getattr(parallel, name)) for name, key in settings.DEGREE_KEYS.items()),
        (f"{ZERO}.stage", "parallel.zero_stage", parallel.zero_stage),
        ("gradient_clipping", "gradient_clipping", plan.gradient_clipping or 0),
    ]
    for key, ours, value in owned:
        written = look_up(given, key)
        is_off = written == 0 and value == 1 and ours == "parallel.model_parallel"
        if written not in (None, AUTO, value) and not is_off:
            yield _contradiction(key, written, ours, value)
    autocast = settings.autocast_precision(given)
    is_autocast = autocast == plan.precision
    for precision, key in settings.precision_switches(given).items():
        written = look_up(given, key)
        if written is (plan.precision != precision) and (written or not is_autocast):
            yield _contradiction(key, str(written).lower(), "precision", plan.precision)
    if autocast and plan.precision == "fp32":
        yield _contradiction("torch_autocast.dtype", autocast, "precision", plan.precision)
    devices = settings.offload_devices(given)
    place = settings.effective_offload(given, parallel.zero_stage)
    if devices and place != parallel.offload:
        key = f"{ZERO}.{next(iter(devices))}"
        message = f"these devices mean offload {place} at this stage, but parallel.offload is {parallel.offload}"
        yield Finding.error("conflicting-keys", key, message, f"set parallel.offload to {place}, or remove them here")


def _contradiction(key: str, written: Any, ours: str, value: Any) -> Finding:
    message = f"{key} is {written}, but {ours} makes it {'unset' if value is None else value}"
    return Finding.error("conflicting-keys", key, message, f"remove {key} here, and set {ours} instead")


def _ignored_offload(plan: distcore.Plan, given: Mapping[str, Any]) -> Iterator[Finding]:
    stage = plan.parallel.zero_stage
    for block, device in settings.offload_devices(given).items():
        place = settings.effective_device(block, device, stage)
        if device not in (AUTO, place):
            message = f"at ZeRO stage {stage} DeepSpeed {'ignores it' if place == 'none' else 'reads nvme as cpu'}"
            yield Finding.warning("unused-setting", f"{ZERO}.{block}", message, "use stage 3, or remove it")


def _combinations(config: Mapping[str, Any]) -> Iterator[Finding]:
    for key, is_requested, stages in _NEEDS_STAGE:
        value = look_up(config, key)
        stage = look_up(config, f"{ZERO}.stage")
        if value not in (None, AUTO) and is_requested(value) and stage not in (*stages, AUTO):
            message = f"DeepSpeed refuses {key} = {str(value).lower()} at ZeRO stage {stage}"
            yield Finding.error("conflicting-keys", key, message, f"remove it, or use stage {stages[-1]}")
    has_bf16_states = look_up(config, "bf16.bf16_optimizer_states") is True
    if has_bf16_states and not look_up(config, "bf16.bf16_master_weights_and_grads"):
        message = "DeepSpeed refuses bf16_optimizer_states without bf16_master_weights_and_grads"
        yield Finding.error("conflicting-keys", "bf16.bf16_optimizer_states", message, "set both, or neither")
    if look_up(config, "fp16.enabled") is True and not config["fp16"].get("loss_scale"):
        for key in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
            value = look_up(config, key)
            if isinstance(value, int) and value < 1:
                yield Finding.error("invalid-value", key, f"dynamic loss scaling cannot use {value}", "set at least 1")
    for old, new in _RENAMED.items():
        if look_up(config, f"{ZERO}.{old}") is not None and look_up(config, f"{ZERO}.{new}") is not None:
            message = f"DeepSpeed refuses {old} beside its successor, {new}"
            yield Finding.error("conflicting-keys", f"{ZERO}.{old}", message, f"remove {old}")


def _optimizer(config: Mapping[str, Any]) -> Iterator[Finding]:
    kind = look_up(config, "optimizer.type")
    if kind is None:
        if config.get("optimizer"):
            message = "DeepSpeed ignores an optimizer block that has no type"
            yield Finding.warning("missing-key", "optimizer.type", message, "set the type, or remove the block")
    elif kind.lower() in _REMOVED_OPTIMIZERS:
        message = f"{kind} has been removed from DeepSpeed: 0.20.3 cannot build it"
        yield Finding.warning("removed-feature", "optimizer.type", message, "use Adam or Lamb, or an older DeepSpeed")
    elif kind.lower() not in (*_OPTIMIZERS, AUTO) and "${" not in kind:
        message = f"{kind!r} is not an optimizer of DeepSpeed 0.20 or of torch.optim"
        yield Finding.warning("invalid-value", "optimizer.type", message, distcore.did_you_mean(kind, _OPTIMIZERS))


def _automatic(config: Mapping[str, Any]) -> Iterator[Finding]:
    keys = list(settings.automatic_keys(config))
    if keys:
        message = (
            f'these are "auto", which only Hugging Face\'s Trainer fills in, and are not checked: {", ".join(keys)}'
        )
        yield Finding.warning("auto-values", keys[0], message, "without the Trainer, give each a value")
