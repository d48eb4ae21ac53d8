"""Make this process ready for DeepSpeed."""

from __future__ import annotations

import functools
import os
import shutil
import sysconfig
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import distcore
from distcore_deepspeed.config import settings


def prepare_runtime(config: Mapping[str, Any], device_type: str, timeout: timedelta | None = None) -> None:
    """Import DeepSpeed for ``device_type`` (``cpu``, ``cuda``...), with all that ``config`` needs from this machine.

    Call it on every rank, with references expanded, before ``deepspeed.init_distributed`` or ``initialize``. It sets
    ``DS_ACCELERATOR``, may extend ``PATH``, and makes Open MPI's local rank agree with ``LOCAL_RANK``. ``timeout`` is
    for the process groups that DeepSpeed makes. Calling it again does no harm.
    """
    if "LOCAL_RANK" in os.environ:
        os.environ.update(open_mpi_variables(os.environ["LOCAL_RANK"]))
    _select_accelerator(device_type)
    _require_precision(config, device_type)
    guard_builds()
    from distcore_deepspeed.internals import groups

    groups.set_timeout(timeout)
    # torch gives this warning for DeepSpeed's calls at every micro-batch, and the user can do nothing about it.
    warnings.filterwarnings(
        "ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is", FutureWarning
    )
    blocks = settings.nvme_blocks(config)
    if blocks:
        import torch.distributed as dist

        from distcore_deepspeed.ops import load_nvme_ops

        rank = str(dist.get_rank()) if dist.is_initialized() else os.environ.get("RANK")
        for block in blocks.values():
            _claim_swap_folder(os.path.realpath(block["nvme_path"]), rank)
        load_nvme_ops()


def guard_builds() -> None:
    from distcore_deepspeed import ops

    os.environ.update(path_with_ninja())
    ops.guard_builds()


def forget_groups() -> None:
    """Call it once torch's process group is destroyed, so that DeepSpeed can join another in this process."""
    from distcore_deepspeed.internals import groups

    groups.forget_groups()


def open_mpi_variables(local_rank: str) -> dict[str, str]:
    """DeepSpeed asserts that Open MPI's local rank is LOCAL_RANK, even where mpirun started only a launcher."""
    name = "OMPI_COMM_WORLD_LOCAL_RANK"
    return {name: local_rank} if name in os.environ else {}


def refuse_unsafe_resume(config: Mapping[str, Any]) -> None:
    """Raise ConfigError where DeepSpeed would resume from a checkpoint without the optimizer's state."""
    if "offload_optimizer" in settings.nvme_blocks(config):
        message = "DeepSpeed loses the optimizer's state when it resumes with that state offloaded to NVMe"
        hint = "for a job that must be resumed, set offload to cpu; or load only the weights, and start a new optimizer"
        raise distcore.ConfigError.of("parallel.offload", message, hint, code="unsafe-resume")


def _select_accelerator(device_type: str) -> None:
    asked = os.environ.setdefault("DS_ACCELERATOR", device_type)
    if asked != device_type:
        raise distcore.LaunchError(
            f"DS_ACCELERATOR is {asked}, but this job runs on {device_type}; unset it, or set resources.accelerator"
        )
    from deepspeed.accelerator import get_accelerator

    # Its modules bind the accelerator's functions as they are imported, so the choice cannot be undone.
    chosen = get_accelerator().device_name()
    if chosen != device_type:
        raise distcore.LaunchError(
            f"DeepSpeed chose {chosen} when it was imported, but this job runs on {device_type}; "
            f"export DS_ACCELERATOR={device_type}, or import deepspeed after setup()"
        )


def _require_precision(config: Mapping[str, Any], device_type: str) -> None:
    from deepspeed.accelerator import get_accelerator

    for precision, switch in settings.precision_switches(config).items():
        if settings.look_up(config, switch) is True and not getattr(get_accelerator(), f"is_{precision}_supported")():
            message = f"DeepSpeed has no {precision} on this machine's {device_type}"
            hint = f"set precision to {'bf16 or fp32' if precision == 'fp16' else 'fp16 or fp32'}"
            raise distcore.ConfigError.of("precision", message, hint, code="unsupported-setting")


def path_with_ninja() -> dict[str, str]:
    """DeepSpeed installs ninja beside the interpreter, which is not on PATH unless the virtualenv is activated."""
    scripts = sysconfig.get_path("scripts")
    if shutil.which("ninja") or not shutil.which("ninja", path=scripts):
        return {}
    return {"PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), scripts])}


@functools.cache
def _claim_swap_folder(path: str, rank: str | None) -> None:
    """Hold a lock until this process ends: swap files are named by rank alone, so two jobs would mix theirs."""
    import fcntl

    try:
        os.makedirs(path, exist_ok=True)
        descriptor = os.open(os.path.join(path, f"distcore-{rank or 'rank'}.lock"), os.O_CREAT | os.O_WRONLY, 0o666)
    except OSError as error:
        problem = f"cannot write swap files in {path}: {error.strerror}"
    else:
        try:
            if rank is not None:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            os.close(descriptor)
            problem = f"rank {rank} of another job keeps its swap files in {path}"
        except OSError:  # a file system without locks
            return
    hint = "set deepspeed.nvme_path to a folder of this job's own, on a fast local disk"
    raise distcore.ConfigError.of("deepspeed.nvme_path", problem, hint, code="unusable-nvme-path")
