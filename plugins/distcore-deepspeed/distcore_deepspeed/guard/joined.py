"""Several optimizers as the one that DeepSpeed takes, so that they share one engine and one gradient norm."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import torch


class JoinedOptimizer(torch.optim.Optimizer):
    """An optimizer whose groups are the very groups of its members, which keep their own state and schedulers."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__([{"params": []}], {})
        self.members = list(members)
        self.param_groups = []
        self.state = _JoinedState(*(member.state for member in members))  # type: ignore[assignment]
        self.follow_members()

    def follow_members(self) -> None:
        """Take up the groups that the script has added or removed. Those that stay keep their order."""
        current = {id(group): group for member in self.members for group in member.param_groups}
        kept = [current.pop(id(group)) for group in self.param_groups if id(group) in current]
        self.param_groups = [*kept, *current.values()]

    def owner_of(self, group: dict[str, Any]) -> torch.optim.Optimizer:
        return next(member for member in self.members if id(group) in map(id, member.param_groups))

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step each member on those of its groups that DeepSpeed has left in ``param_groups`` for this call."""
        for member in self.members:
            shown = [group for group in self.param_groups if self.owner_of(group) is member]
            if not shown:
                continue
            groups = member.param_groups
            member.param_groups = shown
            try:
                member.step()
            finally:
                member.param_groups = groups


class _JoinedState(ChainMap[torch.Tensor, Any]):
    """The members' states. Looking at a tensor that has none must not make an entry in the wrong member."""

    def __getitem__(self, tensor: torch.Tensor) -> Any:
        return next((state[tensor] for state in self.maps if tensor in state), {})

    def __delitem__(self, tensor: torch.Tensor) -> None:
        for state in self.maps:
            state.pop(tensor, None)
