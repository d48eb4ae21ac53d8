"""Count this machine's devices without a framework."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

_VISIBLE = {
    "gpu": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "xpu": ("ZE_AFFINITY_MASK", "XPU_VISIBLE_DEVICES"),
}


def _files(folder: str, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in os.listdir(folder)) if os.path.isdir(folder) else 0


def cpu_quota(cgroup: str) -> int | None:
    """The cores that a container may use, in cgroup v2 or v1. It sees all of its host's."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in Path(cgroup, name).read_text().split())
            return max(quota // period, 1) if quota > 0 else None
    return None


def count_devices(accelerator: str, environ: Mapping[str, str]) -> int | None:
    """None where only a framework could tell."""
    if accelerator == "auto":
        counts = (count_devices(kind, environ) for kind in ("gpu", "npu", "cpu"))
        return next(filter(None, counts))
    if accelerator == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, cpu_quota("/sys/fs/cgroup") or cores)
    for name in _VISIBLE[accelerator]:
        if name in environ:
            return len([each for each in environ[name].split(",") if each.strip() not in ("", "-1", "NoDevFiles")])
    if accelerator == "npu":
        return _files("/dev", r"davinci\d+")
    if accelerator == "xpu" or os.path.exists("/dev/dxg") or not os.path.exists("/proc"):  # also WSL and macOS
        return None
    return _files("/dev", r"nvidia\d+") or (_files("/dev/dri", r"renderD\d+") if os.path.exists("/dev/kfd") else 0)
