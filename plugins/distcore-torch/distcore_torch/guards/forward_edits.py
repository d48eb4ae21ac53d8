"""Refuse a forward pass that changes a parameter of which FSDP2 has given it only a temporary copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

import distcore
from distcore_torch.dtensors import local

_PERIOD = 100
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Imprint(NamedTuple):
    address: int
    dtype: torch.dtype
    #: The sum of its bits as integers, which needs no memory and misses no small change.
    checksum: int


class ForwardEdits:
    """Compares one unit's gathered parameters before and after its first call, and every hundredth from then on.

    An edit through ``.data`` shows only in the values, and reading those at every call would make the host wait. A
    limit that is not applied is exceeded ever more, so an edit that starts late is still found.

    Args:
        gathered: Returns the unit's parameters by name, while it runs.
    """

    def __init__(self, gathered: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._gathered = gathered
        self._calls = 0
        self._before: dict[str, _Imprint] = {}

    def before_forward(self, *_: object) -> None:
        self._before = {} if self._calls % _PERIOD else _imprints_of(self._gathered())
        self._calls += 1

    def after_forward(self, *_: object) -> None:
        if not self._before:
            return
        parameters = self._gathered()
        for name, after in _imprints_of(parameters).items():
            before = self._before.get(name, after)
            is_edited = after.dtype == before.dtype and after.checksum != before.checksum
            # FSDP2 would go on gathering the updates into memory that the parameter has left.
            is_cut_off = after.address != before.address and parameters[name].requires_grad
            if is_edited or is_cut_off:
                raise distcore.DistcoreError(
                    f"the forward pass changes {name}, but under FSDP2 it has only a temporary copy, so the change "
                    "would be lost; make the change between steps, or set parallel.zero_stage to 0 or 1"
                )


@torch.no_grad()
def _imprints_of(parameters: Mapping[str, torch.Tensor]) -> dict[str, _Imprint]:
    """It leaves out those whose bits cannot be read, such as quantised weights and a rehearsal's."""
    imprints = {}
    for name, parameter in parameters.items():
        values = local(parameter).data
        if type(values) is torch.Tensor and not values.is_meta and values.itemsize in _INTEGERS:
            bits = values.view(_INTEGERS[values.itemsize])
            imprints[name] = _Imprint(values.data_ptr(), values.dtype, int(bits.sum(dtype=bits.dtype)))
    return imprints
