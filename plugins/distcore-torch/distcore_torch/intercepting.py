"""A context that sees every call of a torch function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

Function = Callable[..., object]


class Interceptor(TorchFunctionMode, ABC):
    """torch's function mode, with only the arguments that ours need."""

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        return self.intercept(func, args, kwargs or {})

    @abstractmethod
    def intercept(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """Make the call, or stand in for it. The calls that this makes are not intercepted."""
