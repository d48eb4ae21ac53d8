"""Make this process ready for DeepSpeed."""

from __future__ import annotations

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Mapping
from typing import Any

import distcore
from distcore import Finding
from distcore_deepspeed import ops, settings


def prepare_runtime(config: Mapping[str, Any], device_type: str) -> None:
    """Import DeepSpeed for ``device_type`` (``cpu``, ``cuda``...), with all that ``config`` needs from this machine.

    Call it on every rank, with references expanded, before ``deepspeed.init_distributed`` or ``initialize``. It sets
    ``DS_ACCELERATOR``, and may extend ``PATH``. Calling it again does no harm.
    """
    _select_accelerator(device_type)
    _expose_ninja()
    ops.guard_builds()
    if blocks := settings.nvme_blocks(config):
        for block in blocks.values():
            _make_swap_folder(block["nvme_path"])
        ops.load_nvme_ops()


def refuse_unsafe_resume(config: Mapping[str, Any]) -> None:
    """Raise ConfigError where DeepSpeed would resume from a checkpoint without the optimizer's state."""
    if "offload_optimizer" in settings.nvme_blocks(config):
        message = "DeepSpeed loses the optimizer's state when it resumes with that state offloaded to NVMe"
        hint = "for a job that must be resumed, set offload to cpu; or load only the weights, and start a new optimizer"
        raise distcore.ConfigError(Finding.error("unsafe-resume", "parallel.offload", message, hint))


def _select_accelerator(device_type: str) -> None:
    asked = os.environ.setdefault("DS_ACCELERATOR", device_type)
    if asked != device_type:
        raise distcore.LaunchError(
            f"DS_ACCELERATOR is {asked}, but this job runs on {device_type}; unset it, or set resources.accelerator"
        )
    from deepspeed.accelerator import get_accelerator

    # Its modules bind the accelerator's functions as they are imported, so the choice cannot be undone.
    if (chosen := get_accelerator().device_name()) != device_type:
        raise distcore.LaunchError(
            f"DeepSpeed chose {chosen} when it was imported, but this job runs on {device_type}; "
            f"export DS_ACCELERATOR={device_type}, or import deepspeed after setup()"
        )


def _expose_ninja() -> None:
    """DeepSpeed installs ninja beside the interpreter, which is not on PATH unless the virtualenv is activated."""
    scripts = sysconfig.get_path("scripts")
    if shutil.which("ninja") is None and shutil.which("ninja", path=scripts):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), scripts])


def _make_swap_folder(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        message = f"cannot write swap files in {path}: {error.strerror}"
        hint = "set deepspeed.nvme_path to a folder on a fast local disk"
        raise distcore.ConfigError(Finding.error("unusable-nvme-path", "deepspeed.nvme_path", message, hint)) from None
