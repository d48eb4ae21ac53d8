"""Refuse a collective of the script's own in a pass that some other data rank has no samples for.

That rank does not call the loss function, so a loss that gathers from all ranks would wait for it for ever.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch.distributed as dist

import distcore

#: Every way to import a collective ends in one of these methods. The last has another name in older versions.
_METHODS = ("allreduce", "allgather", "all_gather_single", "_allgather_base")
#: The modules between a collective's caller and those methods.
_WRAPPERS = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "torch.distributed.nn",
    "torch.autograd",
    # A deprecated name, such as DeepSpeed calls, goes through the decorator of one of these.
    "typing_extensions",
    "warnings",
    "_py_warnings",
)
#: Fillers join these packages' collectives, which are those of sharded weights and synchronised statistics.
_FRAMEWORKS = ("torch", "deepspeed", "distcore_torch", "distcore_deepspeed")


@contextmanager
def refusing_own_collectives(data_group: Collection[int]) -> Iterator[None]:
    """``data_group`` is this rank and those that hold the same part of the model for other samples."""
    names = [name for name in _METHODS if name in vars(dist.ProcessGroup)]
    if len(names) < len(_METHODS) - 1:
        raise distcore.PluginError(f"this torch's ProcessGroup has only {names}; use a version that is supported")
    with ExitStack() as stack:
        for name in names:
            stack.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
            setattr(dist.ProcessGroup, name, _checked(getattr(dist.ProcessGroup, name), data_group))
        yield


def _checked(method: Callable[..., object], data_group: Collection[int]) -> Callable[..., object]:
    def call(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> object:
        if _is_the_scripts(sys._getframe(1)) and len(set(dist.get_process_group_ranks(group)) & set(data_group)) > 1:
            raise distcore.DistcoreError(
                "the function gathers from or adds up over all ranks, but in this short batch some rank has no samples "
                "to call it with; pass drop_last=True, and give each rank's stream the same length"
            )
        return method(group, *arguments, **keywords)

    return call


def _is_the_scripts(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS
