"""Refuse, before the first step, the optimizers and schedulers that the Engine could not step correctly."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import paddle
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import ReduceOnPlateau

import distcore
from distcore_paddle.collective.workarounds import optimizers as internals

_TRIAL_STEPS = 4
_TRIAL_WIDTH = 3


def require_steppable(optimizers: Sequence[Optimizer], schedulers: Sequence[object]) -> None:
    owners: dict[int, Optimizer] = {}
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if hasattr(optimizer, "inner_optimizer"):
            _refuse(
                f"expected one of paddle.optimizer's classes, got {name}", "return an optimizer that is not wrapped"
            )
        try:
            inspect.signature(optimizer.step).bind()
        except TypeError:
            _refuse(
                f"{name}.step() needs a closure, and the Engine calls it with no argument",
                "use an optimizer that needs only the gradient",
            )
        for parameter in internals.parameters_of(optimizer):
            first = owners.setdefault(id(parameter), optimizer)
            if first is not optimizer:
                _refuse(f"{parameter.name} is in both {type(first).__name__} and {name}", "give it to one of them")
    for scheduler in schedulers:
        if not any(scheduler is internals.scheduler_of(optimizer) for optimizer in optimizers):
            _refuse("the optimizer does not use the scheduler", "pass it as learning_rate")
        if isinstance(scheduler, ReduceOnPlateau):
            _refuse("ReduceOnPlateau needs a metric", "return only the optimizer, and step it yourself")


def require_divisible(optimizer: Optimizer, warn: Callable[[str], None]) -> None:
    """Each rank of a split job updates some of the parameters, whole. Try out that this changes nothing."""
    name = type(optimizer).__name__
    count = len(internals.parameters_of(optimizer))
    try:
        whole, whole_state = _trial(optimizer, range(count))
        parts, part_state = _trial(optimizer, range(0, count, 2))
    except Exception as error:
        warn(f"{name} could not be tried out on small tensors ({error}); it must update each parameter by itself")
        return
    is_same = all(
        np.allclose(whole[place], part, rtol=1e-5, atol=1e-7, equal_nan=True) for place, part in parts.items()
    )
    if not is_same or whole_state != part_state:
        _refuse(
            f"{name} combines its parameters in its update or its own state, and each rank would give it only some",
            "set parallel.zero_stage to 0 and parallel.pipeline_stage to 1",
        )


def _trial(optimizer: Optimizer, places: range) -> tuple[dict[int, Any], str]:
    """Step a copy on small parameters, with gradients at ``places``. Return those, and a text for its own state."""
    real = internals.parameters_of(optimizer)
    small = [internals.stand_in(parameter, _values(parameter.ndim, place, 0)) for place, parameter in enumerate(real)]
    trial = copy.deepcopy(optimizer, {id(parameter): stand_in for parameter, stand_in in zip(real, small, strict=True)})
    with paddle.no_grad():
        for step in range(1, _TRIAL_STEPS + 1):
            for place in places:
                small[place].grad = paddle.to_tensor(_values(small[place].ndim, place, step))
            trial.step()
    return {place: small[place].numpy() for place in places}, repr(internals.own_state(trial))


def _values(dimensions: int, place: int, step: int) -> Any:
    """They lean one way, as real gradients do, without which an adaptive step size would not grow."""
    values = np.random.default_rng([place, step]).normal(1 + place % 3, size=(_TRIAL_WIDTH,) * dimensions)
    return np.asarray(values, np.float32)


def _refuse(message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError.of("make_optimizer", message, hint)
