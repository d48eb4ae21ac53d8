"""Read a DeepSpeed config dict as DeepSpeed reads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

AUTO = "auto"
ZERO = "zero_optimization"
BATCH_KEYS = {
    "global_size": "train_batch_size",
    "micro_size": "train_micro_batch_size_per_gpu",
    "accumulation": "gradient_accumulation_steps",
}
DEGREE_KEYS = {
    "model_parallel": "tensor_parallel.autotp_size",
    "context_parallel": "sequence_parallel_size",
    "pipeline_stage": "pipeline.stages",
}
#: Each offload block, with the switch that it replaced.
OFFLOAD_BLOCKS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
_AUTOCAST_TYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}


def look_up(config: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def put(config: dict[str, Any], dotted: str, value: Any) -> None:
    *blocks, name = dotted.split(".")
    for block in blocks:
        if not isinstance(config.get(block), dict):
            config[block] = {}
        config = config[block]
    config[name] = value


def automatic_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys that are left for Hugging Face's Trainer to fill in."""
    for name, value in config.items():
        key = prefix + name
        if isinstance(value, Mapping):
            yield from automatic_keys(value, f"{key}.")
        elif value == AUTO and key not in ("pipeline.stages", "data_types.keep_in_fp32_modules"):  # DeepSpeed's own
            yield key


def precision_switches(config: Mapping[str, Any]) -> dict[str, str]:
    """The dotted key that turns each half precision on."""
    is_old_spelling = "bfloat16" in config and config.get("bf16") is None
    return {"fp16": "fp16.enabled", "bf16": "bfloat16.enabled" if is_old_spelling else "bf16.enabled"}


def autocast_precision(config: Mapping[str, Any]) -> str | None:
    """The precision of the ``torch_autocast`` block, which leaves the weights in fp32."""
    if look_up(config, "torch_autocast.enabled") is not True:
        return None
    return _AUTOCAST_TYPES.get(str(look_up(config, "torch_autocast.dtype")).removeprefix("torch."))


def offload_devices(config: Mapping[str, Any]) -> dict[str, Any]:
    """The device of each offload block that names one."""
    devices = {}
    for block, old_switch in OFFLOAD_BLOCKS.items():
        device = look_up(config, f"{ZERO}.{block}.device")
        if device is not None:
            devices[block] = device
        elif look_up(config, f"{ZERO}.{old_switch}") is True:
            devices[block] = "cpu"
    return devices


def effective_device(block: str, device: Any, stage: Any) -> str:
    """Where DeepSpeed really puts that state. Below stage 3 it ignores ``offload_param`` and reads nvme as cpu."""
    if device not in ("cpu", "nvme") or stage == 0 or (stage != 3 and block == "offload_param"):
        return "none"
    return str(device) if stage == 3 else "cpu"


def effective_offload(config: Mapping[str, Any], stage: Any) -> str:
    """The slowest device that any state is offloaded to."""
    places = [effective_device(block, device, stage) for block, device in offload_devices(config).items()]
    return max(places, key=("none", "cpu", "nvme").index, default="none")


def nvme_blocks(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The offload blocks that write swap files."""
    if look_up(config, f"{ZERO}.stage") != 3:
        return {}
    return {block: config[ZERO][block] for block, device in offload_devices(config).items() if device == "nvme"}
