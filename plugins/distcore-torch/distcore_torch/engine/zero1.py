"""ZeRO stage 1: each parameter is updated by one rank of a group, which alone keeps its optimizer state.

torch's ZeroRedundancyOptimizer does the same with an optimizer of its own making, which the user's scheduler would not
know, and it takes no tensor-parallel parameter.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch.distributed as dist
from torch import nn

from distcore_torch.dtensors import local


class Owners:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._ranks: dict[nn.Parameter, int] = {}
        self._loads = [0] * group.size()

    def assign(self, parameters: Iterable[nn.Parameter]) -> None:
        """Choose an owner for each new parameter. Frozen ones come last, so that the state in use is balanced."""
        new = [parameter for parameter in parameters if parameter not in self._ranks]
        for parameter in sorted(new, key=lambda each: (not each.requires_grad, -each.numel())):
            rank = self._ranks[parameter] = self._loads.index(min(self._loads))
            self._loads[rank] += parameter.numel()

    def is_own(self, parameter: nn.Parameter) -> bool:
        return self._ranks[parameter] == self._group.rank()

    def broadcast(self, updated: Collection[nn.Parameter]) -> None:
        """Send each updated parameter to the ranks that do not own it."""
        works = [
            dist.broadcast(
                local(parameter).detach(), group=self._group, group_src=self._ranks[parameter], async_op=True
            )
            for parameter in updated
        ]
        for work in works:
            work.wait()
