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
_FIRST_BLOCK = 252  # what goes along with the lengths, so that most values need one round and not two


def all_gather(value: T) -> list[T]:
    payload = pickle.dumps(value)
    blocks = _gather(len(payload).to_bytes(_WORD, "little") + payload[:_FIRST_BLOCK], _WORD + _FIRST_BLOCK)
    excess = max(int.from_bytes(block[:_WORD], "little") for block in blocks) - _FIRST_BLOCK
    rests = _gather(payload[_FIRST_BLOCK:], excess) if excess > 0 else [b""] * len(blocks)
    return [pickle.loads(block[_WORD:] + rest) for block, rest in zip(blocks, rests, strict=True)]


def copy_from_main(parameters: Iterable[Any]) -> None:
    """Give every rank the values that rank 0 has. ``parameter_broadcast`` does that only inside ``Model``."""
    broadcast = ops.Broadcast(0, group=_world())
    for parameter in parameters:
        if parameter.layerwise_parallel or not parameter.size:
            continue
        value = parameter.init_data()
        array = (value.float() if value.dtype == mindspore.bfloat16 else value).asnumpy()  # NumPy has no bfloat16
        (words,) = broadcast((_as_words(array.tobytes(), array.nbytes),))
        array = numpy.frombuffer(words.asnumpy().tobytes(), array.dtype, array.size).reshape(array.shape)
        parameter.set_data(mindspore.Tensor(array.copy(), value.dtype))


def _gather(data: bytes, size: int) -> list[bytes]:
    words = _as_words(data, size)
    rows = ops.AllGather(group=_world())(words).asnumpy().reshape(-1, words.size)
    return [row.tobytes() for row in rows]


def _as_words(data: bytes, size: int) -> Any:
    """``data``, padded to at least ``size`` bytes."""
    return mindspore.Tensor(numpy.frombuffer(data.ljust(size + -size % _WORD, b"\0"), numpy.int32).copy())


def _world() -> Any:
    return mindspore.communication.GlobalComm.WORLD_COMM_GROUP
