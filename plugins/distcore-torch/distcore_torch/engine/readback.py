"""Bring numbers from the device to the host without waiting for the work that is queued after them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import SupportsFloat

import torch


class Readback:
    """A copy of a vector that has been started. ``tolist()`` would wait until the device had nothing left to do."""

    def __init__(self, vector: torch.Tensor) -> None:
        self._host = vector.to("cpu", non_blocking=True)
        self._copied = None
        if vector.device.type != "cpu":
            self._copied = torch.get_device_module(vector.device).Event()
            self._copied.record()

    def wait(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.tolist()


def start_reading(scalars: Sequence[SupportsFloat], device: torch.device) -> Callable[[], list[float]]:
    """Copy the scalars that are on the device in one transfer. Return a function that waits for all of them."""
    on_device = {
        index: scalar
        for index, scalar in enumerate(scalars)
        if isinstance(scalar, torch.Tensor) and scalar.device == device
    }
    readback = None
    if on_device:
        readback = Readback(_as_vector(list(on_device.values())))

    def wait() -> list[float]:
        copied = dict(zip(on_device, readback.wait(), strict=True)) if readback else {}
        return [copied[index] if index in copied else float(scalar) for index, scalar in enumerate(scalars)]

    return wait


def _as_vector(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stacking would round a large count to the type of the loss beside it."""
    if all(scalar.dtype == scalars[0].dtype and not scalar.ndim for scalar in scalars):
        return torch.stack(list(scalars))
    return torch.stack([scalar.reshape(()).double() for scalar in scalars])
