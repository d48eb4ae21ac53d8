"""Run a loss function on a pipeline's stage, which holds only a part of the model."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from distcore.errors import DistcoreError

_ONCE = "in a pipeline, the loss function must call the model exactly once"


def inputs_of(model: Any, run: Callable[[object], object]) -> tuple[Any, ...]:
    """The arguments with which ``run`` calls the model that it is given. It goes no further than that call."""

    def stop(*arguments: object, **keywords: object) -> None:
        if not keywords:
            raise _ModelCalled(*arguments)
        bound = inspect.signature(model.forward).bind(*arguments, **keywords)
        if bound.kwargs:
            name = next(iter(bound.kwargs))
            raise DistcoreError(f"a pipeline passes the model's arguments by position, but got {name}=")
        raise _ModelCalled(*bound.args)

    try:
        run(_ModelProxy(model, stop))
    except _ModelCalled as call:
        return call.args
    raise DistcoreError(_ONCE)


def returning(model: object, output: object) -> object:
    """A stand-in for the model, whose one call returns ``output``."""
    outputs = [output]

    def return_output(*arguments: object, **keywords: object) -> object:
        if not outputs:
            raise DistcoreError(_ONCE)
        return outputs.pop()

    return _ModelProxy(model, return_output)


class _ModelCalled(BaseException):
    """Ends the loss function at its call of the model, past any ``except Exception`` in it."""


class _ModelProxy:
    """The model's attributes, with another call."""

    def __init__(self, model: Any, call: Callable[..., object]) -> None:
        self._model = model
        self.forward = call

    def __call__(self, *arguments: object, **keywords: object) -> object:
        return self.forward(*arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __getitem__(self, index: object) -> object:
        return self._model[index]
