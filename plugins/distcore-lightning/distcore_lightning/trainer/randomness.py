"""The random number generators that decide a loader's order and a model's dropout.

A state is captured as the generators give it, which is quick, and stored as text, which any ``torch.load`` can read.
"""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

#: Each generator's state, by name.
States = Mapping[str, Any]


class Generators:
    """Python's, NumPy's and torch's global generators, and those that the script has given its loaders."""

    def __init__(self, device: torch.device, own: Sequence[torch.Generator] = ()) -> None:
        self._torch = {"cpu": torch.default_generator} | {f"own {number}": one for number, one in enumerate(own)}
        self._device = None if device.type == "cpu" else device

    def capture(self) -> States:
        states: dict[str, Any] = {name: generator.get_state() for name, generator in self._torch.items()}
        states["python"] = random.getstate()
        if "numpy" in sys.modules:
            states["numpy"] = sys.modules["numpy"].random.get_state(legacy=False)
        if self._device is not None:
            states[self._device.type] = torch.get_device_module(self._device).get_rng_state(self._device)
        return states

    def restore(self, stored: Mapping[str, str]) -> None:
        for name, generator in self._torch.items():
            if name in stored:
                generator.set_state(_as_tensor(stored[name]))
        version, words, spare = json.loads(stored["python"])
        random.setstate((version, tuple(words), spare))
        if "numpy" in stored and "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(json.loads(stored["numpy"]))
        if self._device is not None and self._device.type in stored:
            torch.get_device_module(self._device).set_rng_state(_as_tensor(stored[self._device.type]), self._device)


def as_text(states: States) -> dict[str, str]:
    return {name: _as_text(state) for name, state in states.items()}


def _as_text(state: object) -> str:
    if isinstance(state, torch.Tensor):
        return bytes(state.tolist()).hex()
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))


def _as_tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
