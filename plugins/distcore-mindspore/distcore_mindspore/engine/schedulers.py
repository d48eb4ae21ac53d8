"""The schedulers of ``mindspore.experimental.optim``, which have no ``state_dict``."""

from __future__ import annotations

from typing import Any

from mindspore import Parameter, Tensor
from mindspore.experimental.optim.lr_scheduler import ReduceLROnPlateau

from distcore_mindspore.runtime.tensors import overwrite


def step(scheduler: Any) -> None:
    if not isinstance(scheduler, ReduceLROnPlateau):  # only the script has its metric
        scheduler.step()


def state_of(scheduler: Any) -> object:
    """Its counters. The learning rates themselves are the optimizer's state."""
    if hasattr(scheduler, "state_dict"):
        return scheduler.state_dict()
    return {
        "parameters": {name: value.asnumpy().copy() for name, value in _attributes(scheduler, Parameter).items()},
        "numbers": _attributes(scheduler, (int, float)),
        "parts": [state_of(part) for part in _parts(scheduler)],
    }


def restore(scheduler: Any, state: Any) -> None:
    if hasattr(scheduler, "load_state_dict"):
        scheduler.load_state_dict(state)
        return
    for name, value in state["parameters"].items():
        overwrite(getattr(scheduler, name), Tensor(value))
    vars(scheduler).update(state["numbers"])
    for part, own in zip(_parts(scheduler), state["parts"], strict=True):
        restore(part, own)


def _attributes(scheduler: object, kind: type | tuple[type, ...]) -> dict[str, Any]:
    return {name: value for name, value in vars(scheduler).items() if isinstance(value, kind)}


def _parts(scheduler: object) -> list[object]:
    """The schedulers inside one such as SequentialLR."""
    return [part for value in _attributes(scheduler, (list, tuple)).values() for part in value if hasattr(part, "step")]
