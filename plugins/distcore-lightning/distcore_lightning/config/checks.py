"""What Lightning cannot do with a plan."""

from __future__ import annotations

from collections.abc import Iterator

import distcore
from distcore import Finding
from distcore_lightning.config import presets, settings

NO_FP16_ON_CPU = Finding.error(
    "unsupported-setting", "precision", "on a CPU, Lightning would train in bf16 instead of fp16", "set it to bf16"
)


def check(plan: distcore.Plan) -> Iterator[Finding]:
    family = presets.family_of(plan)
    name = presets.name_of(plan)
    accelerator = plan.resources.accelerator
    if accelerator in ("npu", "xpu"):
        message = f"Lightning has no {accelerator} accelerator"
        yield Finding.error("unsupported-setting", "resources.accelerator", message, "use cpu, gpu or another backend")
    if plan.parallel.model_parallel > 1 and family != "fsdp2":
        key = "parallel.model_parallel"
        message = f"the preset {name!r} does not split layers"
        yield Finding.error("preset-conflict", key, message, f"use the preset fsdp2, or remove {key}")
    elif family == "deepspeed":
        yield from _check_deepspeed(plan)
    if family == "fsdp2":
        yield from _check_fsdp2(plan)
    elif family != "deepspeed" and plan.precision == "fp16" and accelerator == "cpu":
        yield NO_FP16_ON_CPU
    ignored = f"this section is ignored, since the strategy is {name}"
    if family != "deepspeed" and plan.config.sections.get("deepspeed"):
        yield Finding.warning("unused-section", "deepspeed", ignored, "remove it, or use a deepspeed preset")
    elif family == "deepspeed" and settings.torch_options(plan).get("compile"):
        message = f"Lightning cannot compile under {name}"
        yield Finding.error("unsupported-setting", "torch.compile", message, "remove it, or use ddp or fsdp2")
    elif family == "deepspeed" and plan.config.sections.get("torch"):
        yield Finding.warning("unused-section", "torch", ignored, "remove it, or use ddp or fsdp2")


def _check_deepspeed(plan: distcore.Plan) -> Iterator[Finding]:
    try:
        import distcore_deepspeed
    except ModuleNotFoundError as error:
        if error.name != "distcore_deepspeed":
            raise
        key = "strategy" if presets.is_named(plan) else "parallel.zero_stage"
        message = f"{presets.name_of(plan)} needs distcore-deepspeed, which is not installed"
        hint = "from distcore's checkout: pip install './plugins/distcore-deepspeed[framework]'"
        yield Finding.error("missing-plugin", key, message, hint)
        return
    findings = distcore_deepspeed.check_config(plan)
    for finding in findings:
        if finding.code != "auto-values" and not finding.key.startswith("torch"):
            yield finding
    if not any(finding.severity == "error" for finding in findings):
        for key in _automatic_keys(settings.deepspeed_config(plan), "deepspeed.config"):
            message = 'only Hugging Face\'s Trainer fills in "auto" here'
            yield Finding.error("invalid-value", key, message, "give it a value, or remove its section")


def _automatic_keys(value: object, key: str) -> Iterator[str]:
    if value == "auto":
        yield key
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _automatic_keys(inner, f"{key}.{name}")


def _check_fsdp2(plan: distcore.Plan) -> Iterator[Finding]:
    parallel = plan.parallel
    stage = "parallel.zero_stage"
    if plan.precision == "fp16":
        message = "Lightning's ModelParallelStrategy has no mixed fp16"
        yield Finding.error("unsupported-setting", "precision", message, "set it to bf16")
    if parallel.offload != "none":
        message = "only DeepSpeed offloads, and Lightning cannot combine it with tensor parallelism"
        yield Finding.error("unsupported-setting", "parallel.offload", message, "remove it, or parallel.model_parallel")
    if parallel.zero_stage == 3:
        if parallel.shard_size != parallel.data_parallel:
            message = f"fsdp2 shards over all {parallel.data_parallel} data-parallel ranks, not {parallel.shard_size}"
            yield Finding.error("unsupported-setting", "parallel.shard_size", message, "remove it")
    elif parallel.zero_stage or parallel.data_parallel != 1:
        message = "with tensor parallelism, Lightning also shards the parameters, which is stage 3"
        if plan.is_set(stage):
            yield Finding.error("unsupported-setting", stage, f"{message}, not {parallel.zero_stage}", "set it to 3")
        else:
            yield Finding.warning("implied-sharding", stage, message, "set strategy to fsdp2 to confirm it")
