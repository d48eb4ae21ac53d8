"""Collectives that work on every device.

On a CPU, MindSpore's barrier returns at once, it reduces only sums of floats, and it cannot broadcast objects.
AllGather and Broadcast do work there, so everything is built from those two.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any, TypeVar

import mindspore
import numpy
from mindspore import ops

T = TypeVar("T")
_WORD = 4  # there is no kernel for bytes, so they travel as int32


def all_gather(value: T) -> list[T]:
    payload = pickle.dumps(value)
    words = int(_gather(numpy.array([len(payload) // _WORD + 1], numpy.int32)).max())
    rows = _gather(numpy.frombuffer(payload.ljust(words * _WORD, b"\0"), numpy.int32).copy())
    return [pickle.loads(row.tobytes()) for row in rows.reshape(-1, words)]


def copy_from_main(parameters: Iterable[Any]) -> None:
    """Give every rank the values that rank 0 has. ``parameter_broadcast`` does that only inside ``Model``."""
    broadcast = ops.Broadcast(0, group=_world())
    for parameter in parameters:
        if not parameter.layerwise_parallel:
            (value,) = broadcast((mindspore.Tensor(parameter.init_data().value()),))
            parameter.set_data(value)


def _gather(array: Any) -> Any:
    return ops.AllGather(group=_world())(mindspore.Tensor(array)).asnumpy()


def _world() -> Any:
    return mindspore.communication.GlobalComm.WORLD_COMM_GROUP
