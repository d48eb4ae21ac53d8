"""MindSpore's two sources of random numbers: a seed for the operators of ``ops``, and a generator for ``mint``."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its functions.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial

import mindspore
import numpy

import distcore
from distcore_mindspore.runtime import internals


def generators() -> dict[str, distcore.RandomGenerator]:
    """A run's seed follows from the first, since ``set_seed`` is what scripts call."""
    return {
        "mindspore_ops": distcore.RandomGenerator(_get_ops_state, _set_ops_state, _seed_ops, _remember_ops),
        "mindspore": distcore.RandomGenerator(_get_state, _set_state, mindspore.manual_seed, _remember),
    }


def _get_ops_state() -> bytes:
    seed, counters = internals.operator_seeds()
    state: dict[str, object] = {"seed": seed, "counters": list(counters.items())}
    if seed is None:  # runs that have not called set_seed must not all have one seed
        state["entropy"] = list(_get_state())
    return json.dumps(state).encode()


def _set_ops_state(content: bytes) -> None:
    state = json.loads(content)
    internals.set_operator_seeds(state["seed"], {tuple(operator): count for operator, count in state["counters"]})


def _seed_ops(seed: int) -> None:
    """``set_seed`` would also seed NumPy, and every ``mindspore.dataset`` pipeline."""
    internals.set_operator_seeds(seed, {})


def _remember_ops() -> Callable[[], None]:
    return partial(internals.set_operator_seeds, *internals.operator_seeds())


def _get_state() -> bytes:
    return bytes(mindspore.get_rng_state().asnumpy())


def _set_state(state: bytes) -> None:
    mindspore.set_rng_state(mindspore.Tensor(numpy.frombuffer(state, numpy.uint8).copy()))


def _remember() -> Callable[[], None]:
    return partial(mindspore.set_rng_state, mindspore.get_rng_state())
