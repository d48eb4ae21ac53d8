"""MindSpore's default generator, from which ``mindspore.mint`` draws. The operators of ``ops`` and ``nn`` do not."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its functions.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import mindspore
import numpy

import distcore


def generators() -> dict[str, distcore.RandomGenerator]:
    return {"mindspore": distcore.RandomGenerator(_get_state, _set_state, mindspore.manual_seed, _remember)}


def _get_state() -> bytes:
    return bytes(mindspore.get_rng_state().asnumpy())


def _set_state(state: bytes) -> None:
    mindspore.set_rng_state(mindspore.Tensor(numpy.frombuffer(state, numpy.uint8).copy()))


def _remember() -> Callable[[], None]:
    return partial(mindspore.set_rng_state, mindspore.get_rng_state())
