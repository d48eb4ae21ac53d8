"""The optimizer's groups as the script made them, which DeepSpeed overwrites with its master tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

import distcore
from distcore_deepspeed.guard.joined import JoinedOptimizer
from distcore_deepspeed.internals.slices import shape_of


class Groups:
    """Remembers which parameters are in each of the optimizer's groups, and which of them DeepSpeed trains."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], names: Mapping[nn.Parameter, str]) -> None:
        #: The one that DeepSpeed is given.
        self.optimizer = optimizers[0] if len(optimizers) == 1 else JoinedOptimizer(optimizers)
        self._names = names
        #: The parameters that the script has put in each group, on whichever stage of a pipeline and frozen or not.
        self.members: list[list[nn.Parameter]] = []
        #: Those that DeepSpeed has master weights for. One that is frozen later stays here, and keeps its state.
        self.trained: dict[nn.Parameter, str] = {}
        #: The indices of the groups that DeepSpeed was given, since it drops empty ones.
        self._given: list[int] = []
        #: The index of the group of each member, and of each tensor that DeepSpeed has put in their place.
        self._group_of: dict[torch.Tensor, int] = {}

    def find_new(self, also: Collection[str] = ()) -> list[nn.Parameter]:
        """The members that have no master weights yet, and are trainable or are named in ``also``."""
        if isinstance(self.optimizer, JoinedOptimizer):
            self.optimizer.follow_members()
        groups = self.optimizer.param_groups
        if len(groups) < len(self.members):
            raise distcore.DistcoreError("a group was removed from the optimizer; freeze its parameters instead")
        self.members += [[] for _ in groups[len(self.members) :]]
        for index, group in enumerate(groups):
            for parameter in group["params"]:
                if parameter not in self._group_of:
                    self._require_in_model(parameter)
                    self._group_of[parameter] = index
                    self.members[index].append(parameter)
                elif self._group_of[parameter] != index:
                    raise distcore.DistcoreError(
                        f"{self._names.get(parameter, 'a parameter')} is in two optimizers or groups; "
                        "give it to one, and if it was there while it was frozen, thaw it and leave out add_param_group"
                    )
        return [
            parameter
            for parameter in chain(*self.members)
            if parameter not in self.trained
            and (parameter.requires_grad or self._names[parameter] in also)
            and shape_of(parameter).numel()
        ]

    def is_member(self, parameter: nn.Parameter) -> bool:
        return parameter in self._group_of

    def _require_in_model(self, parameter: torch.Tensor) -> None:
        if parameter not in self._names:
            raise distcore.DistcoreError(
                f"the optimizer has a tensor of shape {tuple(parameter.shape)} that was not a parameter of the model "
                "when the engine was made, and DeepSpeed would never train it; make it part of the model"
            )

    def fill(self, new: Collection[nn.Parameter], local: Collection[nn.Parameter]) -> None:
        """Put in each group the parameters that this rank is to train, which now include ``new``."""
        trained = {*self.trained, *new}
        self.trained = {parameter: name for parameter, name in self._names.items() if parameter in trained}
        for members, group in zip(self.members, self.optimizer.param_groups, strict=True):
            group["params"] = [parameter for parameter in members if parameter in trained and parameter in local]
        for tensor in [key for key in self.optimizer.state if isinstance(key, torch.Tensor)]:
            del self.optimizer.state[tensor]  # Adagrad makes its state at once

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """The block in which DeepSpeed takes the optimizer. It passes over what is frozen at that moment."""
        frozen = [parameter for parameter in self.trained if not parameter.requires_grad]
        self._given = [index for index, group in enumerate(self.optimizer.param_groups) if group["params"]]
        for parameter in frozen:
            parameter.requires_grad_(True)
        with self.as_given():
            yield
        for parameter in frozen:
            parameter.requires_grad_(False)
        self._group_of = {}
        for index, group in enumerate(self.optimizer.param_groups):
            self._group_of |= dict.fromkeys([*self.members[index], *group["params"]], index)

    def given(self) -> list[dict[str, Any]]:
        """The groups that DeepSpeed was given. Call it outside ``as_given``."""
        return [self.optimizer.param_groups[index] for index in self._given]

    @contextmanager
    def as_given(self) -> Iterator[None]:
        """Outside this block the optimizer has all its groups, whose indices the script and its scheduler count on."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = self.given()
        try:
            yield
        finally:
            self.optimizer.param_groups = groups

    def settings(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return [{key: group[key] for key in group.keys() - {"params", "param_names"}} for group in groups]

    def restore_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        for group, values in zip(self.optimizer.param_groups, settings, strict=True):
            group.update(values)

    def member_names(self, optimizer: torch.optim.Optimizer) -> list[list[str]]:
        """The names in each group of one of the script's optimizers."""
        by_group = dict(zip(map(id, self.optimizer.param_groups), self.members, strict=True))
        return [[self._names[parameter] for parameter in by_group[id(group)]] for group in optimizer.param_groups]
