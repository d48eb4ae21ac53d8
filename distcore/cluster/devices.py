"""Count this machine's devices without a framework."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping

#: For each kind of accelerator, the variables that limit which devices a process sees.
VISIBLE_DEVICE_VARIABLES = {
    "gpu": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK", "XPU_VISIBLE_DEVICES"),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
}


def count_listed(devices: str) -> int:
    """The number of devices that a variable such as ``CUDA_VISIBLE_DEVICES`` lists."""
    return len([device for device in devices.split(",") if device.strip() not in ("", "-1", "NoDevFiles")])


def _count_files(folder: str, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in os.listdir(folder)) if os.path.isdir(folder) else 0


def _read(path: str) -> str:
    with open(path, encoding="ascii") as file:  # pathlib would add several milliseconds to every launch
        return file.read()


def count_amd_gpus(root: str | os.PathLike[str]) -> int:
    """The GPUs in the compute driver's topology whose device file exists. /dev/dri also has other vendors' cards."""
    count = 0
    topology = os.path.join(root, "sys/class/kfd/kfd/topology/nodes")
    if not os.path.isdir(topology):
        return 0
    for node in os.listdir(topology):
        with contextlib.suppress(OSError):  # a cgroup denies access to other jobs' devices
            minor = re.search(r"^drm_render_minor (\d+)$", _read(f"{topology}/{node}/properties"), re.MULTILINE)
            if minor and os.path.exists(os.path.join(root, f"dev/dri/renderD{minor[1]}")):
                count += 1
    return count


def cpu_quota(cgroup: str) -> int | None:
    """The cores that cgroup v2 or v1 allows a container, which can nevertheless see all of its host's cores."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in _read(f"{cgroup}/{name}").split())
            return max(quota // period, 1) if quota > 0 else None
    return None


def count_devices(accelerator: str, environ: Mapping[str, str]) -> int | None:
    """The devices of that kind that a process can use, or None where only a framework could tell."""
    if accelerator == "auto":
        counts = (count_devices(kind, environ) for kind in ("gpu", "npu", "cpu"))
        return next(filter(None, counts))
    if accelerator == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, cpu_quota("/sys/fs/cgroup") or cores)
    for name in VISIBLE_DEVICE_VARIABLES[accelerator]:
        if name in environ:
            return count_listed(environ[name])
    if accelerator == "npu":
        return _count_files("/dev", r"davinci\d+")
    if accelerator == "xpu" or os.path.exists("/dev/dxg") or not os.path.exists("/proc"):  # also WSL and macOS
        return None
    return _count_files("/dev", r"nvidia\d+") or (count_amd_gpus("/") if os.path.exists("/dev/kfd") else 0)
