"""Sort what a script's ``make_optimizer`` has returned into optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from distcore.errors import ConfigError

_USAGE = "return an optimizer, or a tuple or list of optimizers and their schedulers"


def sort_optimizers(made: object, is_optimizer: Callable[[object], bool]) -> tuple[list[Any], list[Any]]:
    """Return the optimizers and the schedulers, each in the order in which they were given.

    Tuples and lists may be nested, as in ``([muon, adamw], [warm_up])``. None stands for no scheduler.
    """
    optimizers = []
    schedulers = []
    # Whatever is listed twice is still stepped once.
    for part in {id(part): part for part in _flattened(made)}.values():
        if is_optimizer(part):
            optimizers.append(part)
        elif callable(getattr(part, "step", None)):
            schedulers.append(part)
        else:
            message = f"it returned a {type(part).__name__}, which is no optimizer and has no step() as a scheduler has"
            raise ConfigError.of("make_optimizer", message, _USAGE)
    if not optimizers:
        found = ", ".join(type(scheduler).__name__ for scheduler in schedulers) or repr(made)
        raise ConfigError.of("make_optimizer", f"it returned {found}, and no optimizer of this framework", _USAGE)
    return optimizers, schedulers


def require_one(backend: str, role: str, parts: list[Any]) -> None:
    """Refuse several optimizers, or several schedulers, on a backend that steps one."""
    if len(parts) > 1:
        names = " and ".join(type(part).__name__ for part in parts)
        message = f"it returned {len(parts)} {role}s ({names}), and the backend {backend} steps only one"
        hint = "return one optimizer, with a parameter group for each set of settings, and at most one scheduler"
        raise ConfigError.of("make_optimizer", message, hint)


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _flattened(part)
    elif value is not None:
        yield value
