"""Give every rank the first rank's tensors."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn


def copy_from_main(
    tensors: Iterable[torch.Tensor], device: torch.device, group: dist.ProcessGroup | None = None
) -> None:
    """Overwrite ``tensors`` with those of the group's first rank. One on the meta device gets memory first."""
    if dist.get_world_size(group) == 1:
        return
    for tensor in tensors:
        if tensor.is_meta:
            torch.utils.swap_tensors(tensor, _like(tensor, torch.empty_like(tensor, device="cpu")))
        moved = tensor.detach().to(device).contiguous()
        dist.broadcast(bytes_of(moved), group=group, group_src=0)
        tensor.data.copy_(moved)  # through `data`, since a backward pass to come may check the tensor's version


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as bytes, since the collectives do not support every type."""
    return tensor.view(-1).view(torch.uint8)


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
