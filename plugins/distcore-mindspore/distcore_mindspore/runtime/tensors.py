"""Change a tensor's value so that compiled graphs see the change.

A graph keeps the memory that a parameter had when the graph first ran, and MindSpore's optimizers are graphs in both
modes. ``set_data`` gives the parameter other memory, after which the optimizer's updates never reach it again.
"""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import mindspore
from mindspore import Tensor, ops


def initialised(tensor: Tensor) -> Tensor:
    """The tensor, with its values.

    MindSpore runs a parameter's initialiser only when the value is first needed.
    """
    ready: Tensor = tensor.init_data() if tensor.has_init else tensor
    return ready


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Copy ``value`` into the memory of a parameter or a buffer, which keeps its type."""
    value = value.astype(tensor.dtype)
    tensor = initialised(tensor)
    if tensor.dtype == mindspore.bfloat16 and mindspore.get_context("device_target") == "CPU":
        tensor.copy_(value)  # Assign has no such kernel
    else:
        ops.assign(tensor, value)


class StableMemory:
    """Moves tensors back to their earlier memory, with the values that a script has given them by ``set_data``."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        unique = {id(tensor): tensor for tensor in tensors}
        #: Each tensor, with a second one that shares its memory and keeps that alive.
        self._pairs = [(tensor, Tensor(initialised(tensor))) for tensor in unique.values()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For a block that runs graphs. A tensor that moves inside it, as to its device, stays there."""
        for tensor, earlier in self._pairs:
            if _has_moved(tensor, earlier) and (tensor.shape, tensor.dtype) == (earlier.shape, earlier.dtype):
                overwrite(earlier, tensor)
                tensor.assign_value(earlier)
        yield
        self._pairs = [
            (tensor, Tensor(tensor) if _has_moved(tensor, earlier) else earlier) for tensor, earlier in self._pairs
        ]


def _has_moved(tensor: Tensor, earlier: Tensor) -> bool:
    return bool(tensor.data_ptr() != earlier.data_ptr())
