"""The job's DeviceMesh."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import distcore


class Mesh(DeviceMesh):  # type: ignore[misc]
    """The axes of ``plan.layout``, and by name also those that cut across them.

    ``data`` is replicate x shard. With expert parallelism, ``expert`` is neighbouring ranks of one stage, and
    ``expert_data`` the ranks that hold the same experts.
    """

    def __init__(self, device_type: str, plan: distcore.Plan) -> None:
        layout, experts = plan.layout, plan.parallel.expert_parallel
        ranks = torch.arange(plan.world_size, device="cpu")
        super().__init__(device_type, ranks.view(layout.shape), mesh_dim_names=layout.axes)
        # Making a group is a collective, so none can be left until the first rank asks for it.
        same = [axis for axis in ("shard", "replicate") if layout.size(axis) == layout.size("data")]
        group = super().get_group(same[0]) if same else dist.new_subgroups_by_enumeration(layout.groups("data"))[0]
        self._derived = {"data": DeviceMesh.from_group(group, device_type, mesh_dim_names=("data",))}
        if experts > 1:
            grid, names = ranks.view(layout.size("pipeline"), -1, experts), ("pipeline", "expert_data", "expert")
            self._derived |= dict.fromkeys(names[1:], DeviceMesh(device_type, grid, mesh_dim_names=names))

    def __getitem__(self, names: str | tuple[str, ...]) -> Any:
        first = names if isinstance(names, str) else names[0]
        return self._derived[first][names] if first in self._derived else super().__getitem__(names)

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        return self[str(mesh_dim)].get_group() if mesh_dim in self._derived else super().get_group(mesh_dim)
