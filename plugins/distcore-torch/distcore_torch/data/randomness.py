"""The random number generators that a training loop on torch draws from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

import distcore


def generators(device: torch.device) -> dict[str, distcore.RandomGenerator]:
    found = distcore.RandomGenerator.standard()
    found["cpu"] = distcore.RandomGenerator(_get_cpu_state, _set_cpu_state, _seed_cpu, _remember_cpu)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        found[device.type] = distcore.RandomGenerator(
            get_state=lambda: bytes(module.get_rng_state(device).tolist()),
            set_state=lambda state: module.set_rng_state(_as_tensor(state), device),
            seed=module.manual_seed,
            remember=lambda: partial(module.set_rng_state, module.get_rng_state(device), device),
            is_on_device=True,
        )
    return found


def _get_cpu_state() -> bytes:
    return bytes(torch.get_rng_state().tolist())


def _set_cpu_state(state: bytes) -> None:
    torch.set_rng_state(_as_tensor(state))


def _seed_cpu(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every device too


def _remember_cpu() -> Callable[[], None]:
    return partial(torch.set_rng_state, torch.get_rng_state())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def capture(device: torch.device) -> dict[str, bytes]:
    return {name: generator.get_state() for name, generator in generators(device).items()}


def restore(states: Mapping[str, bytes], device: torch.device) -> None:
    for name, generator in generators(device).items():
        if name in states:
            generator.set_state(states[name])
