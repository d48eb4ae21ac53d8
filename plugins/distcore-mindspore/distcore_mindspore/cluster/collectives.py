"""Collectives that work on every device.

On a CPU, MindSpore's barrier does not wait, AllReduce only adds floats, and objects cannot be broadcast.
AllGather and Broadcast do work there, so everything is built from those two.
"""

from __future__ import annotations

import itertools
import os
import pickle
import zlib
from collections.abc import Mapping
from typing import TypeVar

import mindspore
import numpy
from mindspore import Tensor, ops

import distcore
from distcore_mindspore.cluster.msrun import SIMULATION
from distcore_mindspore.runtime.tensors import initialised, overwrite

T = TypeVar("T")
_WORD = 4  # the collectives have no kernel for bytes, so they travel as int32
_FIRST_BLOCK = 252  # bytes that are sent along with the lengths, so that most values need only one collective


def all_gather(value: T) -> list[T]:
    payload = pickle.dumps(value)
    blocks = _gather(len(payload).to_bytes(_WORD, "little") + payload[:_FIRST_BLOCK], _WORD + _FIRST_BLOCK)
    excess = max(int.from_bytes(block[:_WORD], "little") for block in blocks) - _FIRST_BLOCK
    rests = _gather(payload[_FIRST_BLOCK:], excess) if excess > 0 else [b""] * len(blocks)
    return [pickle.loads(block[_WORD:] + rest) for block, rest in zip(blocks, rests, strict=True)]


def broadcast(value: T, source: int, is_source: bool) -> T:
    """A small value travels with its length, and a larger one in a broadcast of its own."""
    payload = pickle.dumps(value) if is_source else b""
    length, start = all_gather((len(payload), payload[: _FIRST_BLOCK // 2]))[source]
    if length > len(start):
        (words,) = ops.Broadcast(source, group=world_group())((_as_words(payload, length),))
        start = words.asnumpy().tobytes()
    received: T = pickle.loads(start)
    return received


def has_peers(strategy: distcore.Strategy) -> bool:
    """Whether there are other ranks to talk to. Those of a dry run do not exist."""
    return strategy.plan.world_size > 1 and not os.environ.get(SIMULATION)


def copy_from_main(strategy: distcore.Strategy, tensors: Mapping[str, Tensor]) -> None:
    """Give every rank the values that rank 0 has. ``parameter_broadcast`` does that only inside ``Model``."""
    if not has_peers(strategy):
        return
    _require_same_tensors(strategy, tensors)
    broadcast = ops.Broadcast(0, group=world_group())
    for tensor in {id(tensor): tensor for tensor in tensors.values() if tensor.size}.values():
        array = initialised(tensor).asnumpy()
        (words,) = broadcast((_as_words(array.tobytes(), array.nbytes),))
        array = numpy.frombuffer(words.asnumpy().tobytes(), array.dtype, array.size).reshape(array.shape)
        overwrite(tensor, Tensor(array.copy(), tensor.dtype))


def _require_same_tensors(strategy: distcore.Strategy, tensors: Mapping[str, Tensor]) -> None:
    """A broadcast between tensors of different sizes would hang, or fill one with another's bytes."""
    own = [f"{name} of shape {tensor.shape} in {tensor.dtype}" for name, tensor in tensors.items()]
    if len(set(strategy.all_gather(zlib.crc32(repr(own).encode())))) == 1:
        return
    main, *others = strategy.all_gather(own)
    for rank, other in enumerate(others, 1):
        for expected, found in itertools.zip_longest(main, other, fillvalue="nothing"):
            if expected != found:
                raise distcore.DistcoreError(
                    f"rank 0's model has {expected} where rank {rank}'s has {found}; build the same one on every rank"
                )


def _gather(data: bytes, size: int) -> list[bytes]:
    words = _as_words(data, size)
    rows = ops.AllGather(group=world_group())(words).asnumpy().reshape(-1, words.size)
    return [row.tobytes() for row in rows]


def _as_words(data: bytes, size: int) -> Tensor:
    """``data``, padded to at least ``size`` bytes."""
    return Tensor(numpy.frombuffer(data.ljust(size + -size % _WORD, b"\0"), numpy.int32).copy())


def world_group() -> str:
    return str(mindspore.communication.GlobalComm.WORLD_COMM_GROUP)
