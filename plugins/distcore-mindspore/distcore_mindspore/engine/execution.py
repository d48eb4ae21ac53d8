"""How the Engine runs a model in each of MindSpore's execution modes.

In graph mode, ``mindspore.grad`` would compile the user's loss function too. Python that the compiler cannot follow
then runs once, at compile time, or passes no gradient, with no error. So the Engine compiles the model alone, forward
and backward, and differentiates through it in PyNative mode.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import mindspore
from mindspore import nn

from distcore_mindspore.runtime import device, internals


class Execution:
    """Follows the process's mode, which the config or the script may have set."""

    def __init__(self, model: nn.Cell) -> None:
        self._model = model
        self._compiled = None if internals.is_jitted(model.construct) else mindspore.jit(model)

    def eager(self) -> AbstractContextManager[None]:
        """A context in which nothing is compiled unless it asks to be."""
        return internals.pynative_mode() if device.is_graph_mode() else nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Like ``eager``, except that in graph mode a call of the model runs a compiled graph."""
        model = self._model
        attributes: dict[str, object] = model.__dict__
        if self._compiled is None or not device.is_graph_mode():
            with self.eager():
                yield
            return
        own_construct = attributes.get("construct")
        phase = model.phase
        attributes["construct"] = self._compiled
        model.phase = f"{phase}.{self._fingerprint()}"
        try:
            with self.eager():
                yield
        finally:
            model.phase = phase
            del attributes["construct"]
            if own_construct is not None:
                attributes["construct"] = own_construct

    def _fingerprint(self) -> str:
        """MindSpore caches a graph by the model's phase, and would miss a layer that was frozen or put in eval mode."""
        modes = bytes(bool(cell.training) for _, cell in self._model.cells_and_names())
        trainable = bytes(parameter.requires_grad for parameter in self._model.get_parameters())
        return hashlib.sha256(modes + trainable).hexdigest()[:16]
