"""The job's DeviceMesh."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import distcore
from distcore_torch.strategy import shared_groups
from distcore_torch.strategy.internals import set_timeout


class Mesh(DeviceMesh):
    """A mesh with the axes of ``plan.layout``. It can also be indexed by the names of groups that cut across them.

    ``data`` is replicate x shard. With expert parallelism, ``expert`` is a run of neighbouring ranks in one pipeline
    stage, and ``expert_data`` is the ranks that hold the same experts. Every group has the ``collective_timeout``.
    """

    def __init__(self, device_type: str, plan: distcore.Plan, layout: distcore.Layout | None = None) -> None:
        experts = plan.parallel.expert_parallel if layout is None else 1
        layout = layout or plan.layout
        timeout = None if plan.collective_timeout is None else timedelta(seconds=plan.collective_timeout)
        ranks = torch.arange(plan.world_size, device="cpu")
        super().__init__(device_type, ranks.view(layout.shape), mesh_dim_names=layout.axes)
        # Making a group is a collective, so it cannot wait until one rank asks for the group.
        data_axes = [axis for axis in ("shard", "replicate") if layout.size(axis) == layout.size("data")]
        if data_axes:
            data_group = super().get_group(data_axes[0])
        else:
            data_group, _ = dist.new_subgroups_by_enumeration(layout.groups("data"), timeout=timeout)
        self._derived = {"data": DeviceMesh.from_group(data_group, device_type, mesh_dim_names=("data",))}
        if experts > 1:
            grid = ranks.view(layout.size("pipeline"), -1, experts)
            names = ("pipeline", "expert_data", "expert")
            self._derived |= dict.fromkeys(names[1:], DeviceMesh(device_type, grid, mesh_dim_names=names))
        if timeout is not None:  # a DeviceMesh's groups have torch's default timeout, not the default group's
            for mesh in (self, *self._derived.values()):
                for group in mesh.get_all_groups():
                    set_timeout(group, timeout)

    @staticmethod
    def shared(device_type: str, plan: distcore.Plan, layout: distcore.Layout | None = None) -> Mesh:
        """The mesh for ``plan``, or for another ``layout`` of its ranks. Strategies with equal layouts share one."""
        experts = plan.parallel.expert_parallel if layout is None else 1
        key = ("mesh", device_type, layout or plan.layout, experts, plan.collective_timeout)
        return shared_groups.get(key, lambda: Mesh(device_type, plan, layout))

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        first = names if isinstance(names, str) else names[0]
        return self._derived[first][names] if first in self._derived else super().__getitem__(names)

    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        return self[str(mesh_dim)].get_group() if mesh_dim in self._derived else super().get_group(mesh_dim)
