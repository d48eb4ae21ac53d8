"""Show the Engine's check the values of this rank's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distcore_torch.dtensors import is_dtensor, local

#: On the host a chunk fits the cache, and needs no fresh pages. On a device each one costs a wait.
_HOST_CHUNK_ELEMENTS = 1 << 17
_DEVICE_CHUNK_ELEMENTS = 1 << 22


def chunks_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The elements that this rank holds, in float64, a few megabytes at a time. A sparse tensor gives none."""
    tensor = local(tensor.detach())
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elements = _HOST_CHUNK_ELEMENTS if tensor.is_cpu else _DEVICE_CHUNK_ELEMENTS
    for chunk in tensor.reshape(-1).split(elements):
        yield chunk.double()


def shard_of(parameter: torch.Tensor) -> dict[str, int]:
    """This rank's place along each axis of the mesh over which the parameter is split."""
    if not is_dtensor(parameter):
        return {}
    mesh = parameter.device_mesh
    names = mesh.mesh_dim_names or [str(axis) for axis in range(mesh.ndim)]
    return {
        names[axis]: mesh.get_local_rank(axis)
        for axis, placement in enumerate(parameter.placements)
        if not placement.is_replicate()
    }


def rate_of(group: Mapping[str, Any]) -> float:
    """The learning rate of a group's last update, or 0 where the optimizer does not say.

    A schedule-free optimizer warms up by itself, and reports the result under a key of its own.
    """
    return float(group.get("scheduled_lr", group.get("lr")) or 0.0)
