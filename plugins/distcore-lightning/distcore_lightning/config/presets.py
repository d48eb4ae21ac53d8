"""Lightning's strategy names, and which of its strategies a plan calls for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import distcore

Family = Literal["single_device", "ddp", "deepspeed", "fsdp2"]


def _sharding(stage: int, offload: str = "none") -> dict[str, Any]:
    return {"parallel.zero_stage": stage, "parallel.offload": offload}


#: The keywords of DDPStrategy that each name stands for.
DDP: Mapping[str, Mapping[str, Any]] = {
    "ddp": {},
    "ddp_find_unused_parameters_false": {"find_unused_parameters": False},
    "ddp_find_unused_parameters_true": {"find_unused_parameters": True},
    "ddp_notebook": {},
}
# The DeepSpeed names are here too, so that using one without distcore-deepspeed gives its install command.
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "auto": {},
    **{name: _sharding(0) for name in DDP},
    "deepspeed": _sharding(2),
    "deepspeed_stage_1": _sharding(1),
    "deepspeed_stage_2": _sharding(2),
    "deepspeed_stage_2_offload": _sharding(2, "cpu"),
    "deepspeed_stage_3": _sharding(3),
    "deepspeed_stage_3_offload": _sharding(3, "cpu"),
    "deepspeed_stage_3_offload_nvme": _sharding(3, "nvme"),
    "fsdp": _sharding(3),
    "fsdp2": _sharding(3),
}
UNSUPPORTED: Mapping[str, str] = {
    **{
        f"ddp_{start}{unused}": "use ddp_notebook to fork the ranks, or ddp in a script"
        for start in ("spawn", "fork", "notebook")
        for unused in ("", "_find_unused_parameters_false", "_find_unused_parameters_true")
        if f"ddp_{start}{unused}" not in DDP
    },
    **dict.fromkeys(
        ("single_tpu", "single_xla", "xla", "xla_debug", "xla_fsdp"), "XLA devices are not supported; use ddp or fsdp2"
    ),
    "deepspeed_stage_1_offload": "remove strategy, and set parallel.zero_stage to 1 and parallel.offload to cpu",
    "dp": "use ddp",
    "fsdp_cpu_offload": "use fsdp2, or deepspeed_stage_3_offload to offload",
    "single_device": "remove strategy; one device needs none",
}


def is_named(plan: distcore.Plan) -> bool:
    """Whether the config names a preset, rather than leaving the choice to the backend."""
    return plan.config.strategy not in (None, "auto")


def name_of(plan: distcore.Plan) -> str:
    """The preset that was named, or else Lightning's name for the layout that the other keys describe."""
    parallel = plan.parallel
    if is_named(plan):
        return str(plan.config.strategy)
    if parallel.model_parallel > 1:
        return "fsdp2"
    if parallel.zero_stage or parallel.offload != "none" or plan.config.sections.get("deepspeed"):
        offload = {"none": "", "cpu": "_offload", "nvme": "_offload_nvme"}[parallel.offload]
        return f"deepspeed_stage_{parallel.zero_stage}{offload}"
    return "ddp" if plan.world_size > 1 else "single_device"


def family_of(plan: distcore.Plan) -> Family:
    name = name_of(plan)
    if name in DDP:
        return "ddp"
    if name in ("fsdp", "fsdp2"):
        return "fsdp2"
    return "single_device" if name == "single_device" else "deepspeed"
