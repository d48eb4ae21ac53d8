"""The models of a job's Engines. One Engine's loss function may call another's model, as a GAN's does."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING

import distcore

if TYPE_CHECKING:
    from torch import nn


class JobModels:
    """Ranks make their Engines in the same order, so a model has the same number on each."""

    def __init__(self) -> None:
        self.by_number: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._communicating: list[distcore.Strategy] = []

    def add(self, model: nn.Module, strategy: distcore.Strategy, communicates: bool) -> None:
        self.by_number[next(self._numbers)] = model
        if communicates:
            self._communicating = [other for other in self._communicating if other.is_set_up] + [strategy]

    @property
    def communicate(self) -> bool:
        """Whether the forward pass of any model that may still be called holds collectives."""
        return any(strategy.is_set_up for strategy in self._communicating)
