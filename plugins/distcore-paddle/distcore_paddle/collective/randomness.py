"""Paddle's random number generators."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import partial

import paddle

import distcore
from distcore_paddle.collective.checkpoint import Unpickler


def generators() -> dict[str, distcore.RandomGenerator]:
    """The generator of this rank's device. ``paddle.seed`` seeds the CPU's with it."""
    kind, _, number = paddle.get_device().partition(":")
    index = int(number or 0)
    own = distcore.RandomGenerator(partial(_get_state, index), partial(_set_state, index), paddle.seed, _remember)
    return {f"paddle_{kind}": own}


def _get_state(index: int) -> bytes:
    return pickle.dumps(paddle.get_rng_state()[index])


def _set_state(index: int, state: bytes) -> None:
    states = list(paddle.get_rng_state())
    states[index] = Unpickler(io.BytesIO(state)).load()
    paddle.set_rng_state(states)


def _remember() -> Callable[[], None]:
    states = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}

    def put_back() -> None:
        for device, state in states.items():
            paddle.set_rng_state(state, device)

    return put_back
