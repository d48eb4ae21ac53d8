"""Show the Engine's check this rank's weights and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.internals.shards import own_shard
from distcore_deepspeed.internals.slices import Master

NoteGradient = Callable[[str, torch.Tensor, torch.Tensor, float | None], None]
#: The elements that are compared at a time, which bounds the extra memory.
_CHUNK = 2**22


def parts_of(parameter: nn.Parameter, guard: ZeroGuard, label_of_copies: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What this rank holds of a parameter, each under a label that it shares with the ranks that hold the same."""
    own_label = f"rank {dist.get_rank()}"
    if guard.shards is None or guard.shards.is_kept_whole(parameter):
        yield label_of_copies, parameter
    shard = own_shard(parameter)
    if shard:
        yield own_label, shard[1]
    # In half precision an update may be rounded away, and then shows only in the master weights.
    master = guard.master_of(parameter)
    if master and parameter.itemsize < 4 and not guard.is_on_nvme:
        yield f"master weights of {own_label}", master.slices[parameter].of(master.tensor)


def note_gradients(
    note: NoteGradient, names: Mapping[nn.Parameter, str], master: Master, group: Mapping[str, Any]
) -> None:
    """Report a master tensor's gradient, whichever parameters are taken to be unused: that may be what is wrong."""
    gradient = master.tensor.grad
    if gradient is None or gradient.is_sparse:
        return
    rate = float(group.get("scheduled_lr", group.get("lr")) or 0)  # a schedule-free optimizer warms up by itself
    for parameter, piece in master.slices.items():
        if piece.size and parameter in names and parameter.requires_grad:
            note(names[parameter], piece.of(master.tensor), piece.of(gradient), rate)


def require_copied_back(guard: ZeroGuard, names: Mapping[nn.Parameter, str]) -> None:
    """Raise unless the model has the master weights, rounded. In half precision, only those are sure to move."""
    for master in guard.masters:
        if master.weights is None or master.weights.itemsize >= 4:
            continue
        for parameter, piece in master.slices.items():
            if parameter in names and not _is_rounded(piece.of(master.weights), piece.of(master.tensor)):
                raise distcore.DistcoreError(
                    f"{names[parameter]} differs from its master weights on rank {dist.get_rank()}, so the optimizer's "
                    "step does not reach the model's weights; use a version of DeepSpeed that distcore supports"
                )


def _is_rounded(rounded: torch.Tensor, exact: torch.Tensor) -> bool:
    """Allows for a kernel that rounds toward zero."""
    limits = torch.finfo(rounded.dtype)
    return all(
        torch.allclose(part, original.to(part), rtol=limits.eps, atol=limits.tiny, equal_nan=True)
        for part, original in zip(rounded.split(_CHUNK), exact.split(_CHUNK), strict=True)
    )
