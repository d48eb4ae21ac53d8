"""DeepSpeed makes process groups of its own, with no way to give them a timeout, and remembers them for ever."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta

import deepspeed
import torch.distributed as dist
from deepspeed.comm.torch import TorchBackend
from deepspeed.utils import groups
from torch.distributed.device_mesh import DeviceMesh

from distcore_deepspeed.internals.patching import overriding, replace, require
from distcore_torch.guards import set_timeout as set_group_timeout

_new_group: Callable[..., dist.ProcessGroup] = require(TorchBackend, "new_group")
_new_mesh: Callable[..., DeviceMesh] = require(TorchBackend, "init_device_mesh")


def set_timeout(timeout: timedelta | None) -> None:
    """Give ``timeout`` to every group that DeepSpeed makes from now on; None restores torch's own."""

    def new_group(*arguments: object, **keywords: object) -> dist.ProcessGroup:
        with overriding(dist, "new_group", functools.partial(dist.new_group, timeout=timeout)):
            return _new_group(*arguments, **keywords)

    def new_mesh(*arguments: object, **keywords: object) -> DeviceMesh:
        mesh = _new_mesh(*arguments, **keywords)
        if timeout is not None:
            for group in mesh.get_all_groups():
                set_group_timeout(group, timeout)
        return mesh

    replace(TorchBackend, "new_group", new_group)
    replace(TorchBackend, "init_device_mesh", new_mesh)


def forget_groups() -> None:
    """Drop what DeepSpeed remembers of a process group that is gone."""
    replace(deepspeed.comm.comm, "cdb", None)
    replace(groups, "_WORLD_GROUP", None)
    replace(groups, "mpu", None)
