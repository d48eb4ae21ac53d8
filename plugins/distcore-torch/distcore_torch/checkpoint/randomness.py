"""The random generators that a training loop draws from."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch


def capture(device: Any) -> dict[str, bytes]:
    """Each generator's state, as bytes so that two can be compared."""
    states = {"python": pickle.dumps(random.getstate()), "cpu": bytes(torch.get_rng_state().tolist())}
    if "numpy.random" in sys.modules:
        states["numpy"] = pickle.dumps(sys.modules["numpy.random"].get_state(legacy=False))
    if device.type != "cpu":
        states[device.type] = bytes(torch.get_device_module(device).get_rng_state(device).tolist())
    return states


def restore(states: Mapping[str, bytes], device: Any) -> None:
    def tensor(name: str) -> Any:
        return torch.frombuffer(bytearray(states[name]), dtype=torch.uint8)

    if "python" in states:
        random.setstate(pickle.loads(states["python"]))
    if "numpy" in states:
        import numpy.random

        numpy.random.set_state(pickle.loads(states["numpy"]))
    if "cpu" in states:
        torch.set_rng_state(tensor("cpu"))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(tensor(device.type), device)


def shared_by(ranks: Sequence[Mapping[str, bytes]]) -> dict[str, bytes]:
    """The generators that are in one state on every rank."""
    return {name: state for name, state in ranks[0].items() if all(other.get(name) == state for other in ranks)}


def branch(seed: str, names: Sequence[str], device: Any) -> None:
    """Start the named generators on streams that depend only on ``seed``."""
    number = random.Random(seed).getrandbits(32)
    if "python" in names:
        random.seed(number)
    if "numpy" in names:
        import numpy.random

        numpy.random.seed(number)
    if "cpu" in names:
        torch.default_generator.manual_seed(number)
    if device.type != "cpu" and device.type in names:
        torch.get_device_module(device).manual_seed(number)
