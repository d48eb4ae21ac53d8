"""Bring numbers from the device to the host without waiting for the work that is queued after them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from distcore_torch.engine.base import Engine


class Readback:
    """Starts the copy of a vector. ``item()`` and ``tolist()`` would wait until the device had nothing left to do."""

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


class LossSums:
    """Takes this rank's losses and their weights, which are known once the last forward pass has run."""

    def __init__(self, engine: Engine) -> None:
        terms = engine.losses.take_terms()
        device = engine.strategy.device
        weights = []
        self._factors = [term.factor for term in terms]
        self._samples = sum(term.rows for term in terms)
        self._host_weight = 0.0
        for term in terms:
            if isinstance(term.weight, torch.Tensor) and term.weight.device == device:
                weights.append(term.weight)
            else:
                self._host_weight += float(term.weight)
        numbers = _as_vector([*(term.value for term in terms), *weights], device)
        self._device_weights = numbers[len(terms) :] if weights else None
        self._readback = Readback(numbers)

    def divide_by_weight(self, number: float) -> float | torch.Tensor:
        """Return ``number`` divided by this rank's weight, or 0 for a weight of 0, without waiting for the device."""
        if self._device_weights is None:
            return number / self._host_weight if self._host_weight else 0.0
        weight = self._device_weights.sum() + self._host_weight
        return torch.where(weight != 0, number / weight, 0.0)

    def wait(self) -> tuple[float, float, float]:
        """Return the summed loss, the weight and the number of samples."""
        numbers = self._readback.wait()
        total = sum(value * factor for value, factor in zip(numbers, self._factors, strict=False))
        return total, self._host_weight + sum(numbers[len(self._factors) :]), self._samples


def _as_vector(scalars: Sequence[object], device: torch.device) -> torch.Tensor:
    parts = [torch.as_tensor(each, dtype=torch.float64, device=device).reshape(()) for each in scalars]
    return torch.stack(parts) if parts else torch.zeros(0)
