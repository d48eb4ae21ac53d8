"""The random number generators that a training loop on torch draws from."""

from __future__ import annotations

from collections.abc import Mapping

import torch

import distcore


def generators(device: torch.device) -> dict[str, distcore.RandomGenerator]:
    found = distcore.RandomGenerator.standard()
    found["cpu"] = distcore.RandomGenerator(
        lambda: bytes(torch.get_rng_state().tolist()),
        lambda state: torch.set_rng_state(_as_tensor(state)),
        torch.default_generator.manual_seed,
    )
    if device.type != "cpu":
        module = torch.get_device_module(device)
        found[device.type] = distcore.RandomGenerator(
            lambda: bytes(module.get_rng_state(device).tolist()),
            lambda state: module.set_rng_state(_as_tensor(state), device),
            module.manual_seed,
        )
    return found


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def capture(device: torch.device) -> dict[str, bytes]:
    return {name: generator.get_state() for name, generator in generators(device).items()}


def restore(states: Mapping[str, bytes], device: torch.device) -> None:
    for name, generator in generators(device).items():
        if name in states:
            generator.set_state(states[name])
