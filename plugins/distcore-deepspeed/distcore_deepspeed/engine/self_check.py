"""Show the Engine's check this rank's weights and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distcore_deepspeed.guard.guard import ZeroGuard
from distcore_deepspeed.internals.shards import own_shard
from distcore_deepspeed.internals.slices import Master

NoteGradient = Callable[[str, torch.Tensor, torch.Tensor, float | None], None]


def parts_of(parameter: nn.Parameter, guard: ZeroGuard, label_of_copies: str) -> Iterator[tuple[str, torch.Tensor]]:
    """What this rank holds of a parameter, each under a label that it shares with the ranks that hold the same."""
    own_label = f"rank {dist.get_rank()}"
    if guard.shards is None or guard.shards.is_kept_whole(parameter):
        yield label_of_copies, parameter
    if shard := own_shard(parameter):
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
