"""ZeRO stage 1: each parameter is updated by one rank of a group, which alone keeps its optimizer state.

torch's ZeroRedundancyOptimizer does the same with an optimizer of its own making, which the user's scheduler would not
know, and it takes no tensor-parallel parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import torch.distributed as dist
from torch import nn

from distcore_torch.dtensors import local


class Owners:
    """The rank of a sharding group that updates each parameter."""

    def __init__(self, group_of: Callable[[nn.Parameter], dist.ProcessGroup]) -> None:
        self._group_of = group_of
        self._ranks: dict[nn.Parameter, int] = {}
        #: The number of elements that each rank of a group owns.
        self._loads: dict[dist.ProcessGroup, list[int]] = {}

    def assign(self, parameters: Iterable[nn.Parameter]) -> None:
        """Choose an owner for each new parameter. Frozen ones come last, so that the state in use is balanced."""
        new = [parameter for parameter in parameters if parameter not in self._ranks]
        new.sort(key=lambda parameter: (not parameter.requires_grad, -parameter.numel()))
        for parameter in new:
            group = self._group_of(parameter)
            loads = self._loads.setdefault(group, [0] * group.size())
            rank = loads.index(min(loads))
            self._ranks[parameter] = rank
            loads[rank] += parameter.numel()

    def is_own(self, parameter: nn.Parameter) -> bool:
        return self._ranks[parameter] == self._group_of(parameter).rank()

    def broadcast(self, updated: Collection[nn.Parameter]) -> None:
        """Send each updated parameter to the ranks that do not own it."""
        transfers = []
        for parameter in updated:
            values = local(parameter).detach()
            group = self._group_of(parameter)
            transfers.append(dist.broadcast(values, group=group, group_src=self._ranks[parameter], async_op=True))
        for transfer in transfers:
            transfer.wait()
