"""Helpers for tensors that may be DTensors. They avoid the slow import of that class."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import DTensor

#: A block of a tensor, as a slice for each dimension.
Region = tuple[slice, ...]


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    return hasattr(tensor, "placements")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that this rank holds."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def region_of(tensor: torch.Tensor) -> Region:
    """Where this rank's part lies in the whole tensor."""
    if not is_dtensor(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()  # how a DTensor describes itself to torch.distributed.checkpoint
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
