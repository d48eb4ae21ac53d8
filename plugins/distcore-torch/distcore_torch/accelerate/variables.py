"""What ``accelerate launch`` would export, so that a script on Accelerate runs unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from distcore_torch.accelerate.keys import DEVICES, File

#: The defaults of ``accelerate launch``, where they differ from those of the library that reads the variables.
_FSDP_DEFAULTS = {
    "version": 1,
    "min_num_params": 100_000_000,
    **dict.fromkeys(("use_orig_params", "cpu_ram_efficient_loading", "sync_module_states"), True),
}
_DEEPSPEED_LAUNCHERS = ("hostfile", "exclusion_filter", "inclusion_filter", "multinode_launcher")
_RENAMED = {
    "FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT_FLAG": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "ACCELERATE_DEEPSPEED_GRADIENT_ACCUMULATION_STEPS": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "ACCELERATE_DEEPSPEED_GRADIENT_CLIPPING": "ACCELERATE_GRADIENT_CLIPPING",
}


def variables(file: File, kind: str, precision: str) -> dict[str, Any]:
    top = file.top
    sections = file.sections
    found: dict[str, Any] = {"ACCELERATE_MIXED_PRECISION": precision}
    if top.get("debug"):
        found["ACCELERATE_DEBUG_MODE"] = True
    if top.get("enable_cpu_affinity"):
        found["ACCELERATE_CPU_AFFINITY"] = 1
    if kind == "MULTI_CPU" or (kind == "NO" and top.get("use_cpu")):
        found["ACCELERATE_USE_CPU"] = True
    if top.get("gpu_ids", "all").lower() != "all":
        found[DEVICES.get(kind, DEVICES["MULTI_GPU"])[1]] = top["gpu_ids"].replace(" ", "")
    dynamo = {"backend": top["dynamo_backend"]} if "dynamo_backend" in top else sections["dynamo_config"]
    compiler = dynamo.get("backend", "no").upper()
    if compiler not in ("NO", "FALSE"):
        found |= _with_prefix("ACCELERATE_DYNAMO_", dynamo | {"backend": compiler})
    if precision == "fp8":
        found |= _with_prefix("ACCELERATE_FP8_", sections["fp8_config"])
        overrides = found.pop("ACCELERATE_FP8_OVERRIDE_LINEAR_PRECISION", "").replace(",", " ").split()
        found |= _with_prefix(
            "ACCELERATE_FP8_OVERRIDE_", dict(zip(("fprop", "dgrad", "wgrad"), overrides, strict=False))
        )
    if kind == "FSDP":
        found |= {"ACCELERATE_USE_FSDP": True} | _with_prefix("FSDP_", _FSDP_DEFAULTS | sections["fsdp_config"])
    if kind == "DEEPSPEED":
        given = {name.removeprefix("deepspeed_"): value for name, value in sections["deepspeed_config"].items()}
        own = {name: value for name, value in given.items() if name not in _DEEPSPEED_LAUNCHERS}
        found |= {"ACCELERATE_USE_DEEPSPEED": True} | _with_prefix("ACCELERATE_DEEPSPEED_", own)
    if sections["parallelism_config"]:
        found["ACCELERATE_USE_PARALLELISM_CONFIG"] = True
        found |= _with_prefix("PARALLELISM_CONFIG_", sections["parallelism_config"])
    return found


def _with_prefix(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(prefix + name.upper(), prefix + name.upper()): value for name, value in values.items()}
