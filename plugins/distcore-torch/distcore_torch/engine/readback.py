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


def start_reading(scalars: Sequence[SupportsFloat]) -> Callable[[], list[float]]:
    """Copy those of the scalars that are on a device in one transfer. Return a function that waits for all of them."""
    on_device = {
        index: scalar for index, scalar in enumerate(scalars) if isinstance(scalar, torch.Tensor) and not scalar.is_cpu
    }
    readback = None
    if on_device:
        readback = Readback(torch.stack([scalar.reshape(()).double() for scalar in on_device.values()]))

    def wait() -> list[float]:
        copied = dict(zip(on_device, readback.wait(), strict=True)) if readback else {}
        return [copied[index] if index in copied else _number(scalar) for index, scalar in enumerate(scalars)]

    return wait


def _number(scalar: SupportsFloat) -> float:
    return float(scalar.item() if isinstance(scalar, torch.Tensor) else scalar)
