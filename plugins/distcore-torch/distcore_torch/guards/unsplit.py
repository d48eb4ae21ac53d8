"""Under tensor parallelism, complete the gradients of parameters that are not split but act on split activations.

Qwen3's ``q_norm`` is one: each rank applies the whole of it to its own heads, and so gets a part of its gradient. A
plan of colwise and rowwise styles cannot say so. Such a parameter is found by its first gradient, which differs between
the ranks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch.dtensors import is_dtensor, local
from distcore_torch.guards import assignments, gradients

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from distcore_torch.strategy.group import ProcessGroupStrategy


class UnsplitParameters:
    """The parameters that tensor parallelism has left whole.

    Args:
        model: The model, with its layers split.
        strategy: The job's strategy.
        mesh: The tensor-parallel axis of the mesh, with its name.
        stage: In a pipeline, the part of the model that this rank holds.
    """

    def __init__(
        self, model: nn.Module, strategy: ProcessGroupStrategy, mesh: DeviceMesh, stage: nn.Module | None = None
    ) -> None:
        assignments.keep_assignments()
        self._strategy = strategy
        self._group = mesh.get_group()
        self._names = [name for name, _ in model.named_parameters()]
        self._parameters = list(model.parameters())
        held = set((model if stage is None else stage).parameters())
        self._held = {index for index, parameter in enumerate(self._parameters) if parameter in held}
        self._partial: set[int] = set()
        axis = {*(mesh.mesh_dim_names or ()), "expert"}  # an expert's gradient is complete already
        self._unchecked = {
            index
            for index, parameter in enumerate(self._parameters)
            if not (is_dtensor(parameter) and axis.intersection(parameter.device_mesh.mesh_dim_names or ()))
        }

    def complete_gradients(self, used: set[int]) -> None:
        """Add up the gradients of which each rank has a part. It is a collective, to be called once for an update.

        Args:
            used: The parameters that have a gradient on any rank.
        """
        due = sorted(self._unchecked & used)
        if due:
            self._classify(due)
        partial = [self._parameters[index] for index in sorted(self._held & self._partial & used)]
        gradients.all_reduce(partial, self._group, self._strategy.device)

    def _classify(self, due: Sequence[int]) -> None:
        sums = self._strategy.sum_over_ranks([square for index in due for square in self._squares(index)])
        if not all(map(math.isfinite, sums)):  # the step will be skipped
            return
        # Kernels that add in any order leave the ranks' gradients slightly different.
        tolerance = 1e-4 if self._strategy.plan.precision == "fp32" else 2e-2
        noise = 1e-12 * max(sums[::2])
        for index, size, deviation in zip(due, sums[::2], sums[1::2], strict=True):
            if deviation > max(tolerance**2 * size, noise):
                self._require_vector(index)
                self._partial.add(index)
            if size:
                self._unchecked.remove(index)

    def _squares(self, index: int) -> list[float]:
        """The squared norms of this rank's gradient, and of its distance from the mean over the group."""
        parameter = self._parameters[index]
        if index not in self._held:
            return [0.0, 0.0]
        gradient = local(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        gradient = gradient.to(self._strategy.device).to_dense()
        mean = gradient.div(self._group.size()).contiguous()
        dist.all_reduce(mean, group=self._group)
        return [float(gradient.norm()) ** 2, float(mean.sub_(gradient).norm()) ** 2]

    def _require_vector(self, index: int) -> None:
        """A matrix is on a path that bypasses the split layers, so every earlier layer has a wrong gradient too."""
        if self._parameters[index].ndim > 1:
            raise distcore.DistcoreError(
                f"the ranks of a tensor-parallel group get different gradients for {self._names[index]}, "
                "which is not split, so the step was not applied; in the tensor plan, split every layer that feeds "
                "the activations between a colwise and a rowwise layer, and give those ranks the same batch"
            )
