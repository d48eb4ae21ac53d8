"""How the Engine runs a model in each of MindSpore's execution modes.

In graph mode, ``mindspore.grad`` would compile the user's loss function too. Python that the compiler cannot follow
then runs once, at compile time, or passes no gradient, with no error. So the Engine compiles the model alone, forward
and backward, and differentiates through it in PyNative mode. A loss cell in the model is not compiled either, since
the Engine must see what its mean is divided by.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import mindspore
from mindspore import nn
from mindspore.nn.layer.container import CellDict, CellList

from distcore_mindspore.runtime import device, internals


class Execution:
    """Follows the process's mode, which the config or the script may have set."""

    def __init__(self, model: nn.Cell) -> None:
        cells = [cell for cell in _cells_beside_losses(model) if not internals.is_jitted(cell.construct)]
        self._compiled = {id(cell): (cell, mindspore.jit(cell)) for cell in cells}

    def eager(self) -> AbstractContextManager[None]:
        """A context in which nothing is compiled unless it asks to be."""
        return internals.pynative_mode() if device.is_graph_mode() else nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Like ``eager``, except that in graph mode a call of the model runs a compiled graph."""
        with ExitStack() as stack:
            if device.is_graph_mode():
                for cell, compiled in self._compiled.values():
                    stack.enter_context(_constructing_with(cell, compiled))
            with self.eager():
                yield


def _cells_beside_losses(cell: nn.Cell) -> Iterator[nn.Cell]:
    """The largest parts of a cell that can be called, and hold no loss cell."""
    has_loss = any(isinstance(inner, nn.LossBase) for _, inner in cell.cells_and_names())
    if has_loss or isinstance(cell, CellList | CellDict):
        for child in cell.cells():
            yield from _cells_beside_losses(child)
    else:
        yield cell


@contextmanager
def _constructing_with(cell: nn.Cell, compiled: object) -> Iterator[None]:
    attributes: dict[str, object] = cell.__dict__
    own_construct = attributes.get("construct")
    phase = cell.phase
    attributes["construct"] = compiled
    cell.phase = f"{phase}.{_fingerprint(cell)}"
    try:
        yield
    finally:
        cell.phase = phase
        del attributes["construct"]
        if own_construct is not None:
            attributes["construct"] = own_construct


def _fingerprint(cell: nn.Cell) -> str:
    """MindSpore caches a graph by the cell's phase, and would miss a layer that was frozen or put in eval mode."""
    modes = bytes(bool(inner.training) for _, inner in cell.cells_and_names())
    trainable = bytes(parameter.requires_grad for parameter in cell.get_parameters())
    return hashlib.sha256(modes + trainable).hexdigest()[:16]
