"""The order that a script's sampler gives an epoch."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterable, Sequence

from distcore.errors import ConfigError
from distcore.training.data.source import Memory
from distcore.training.randomness import Seeds


def order_of_epoch(sampler: Iterable[int], epoch: int, seeds: Seeds, memory: Memory) -> Sequence[int]:
    """What the sampler draws for that epoch, as if this process had gone through the earlier ones."""
    if memory.drawn is not None and memory.drawn[0] == epoch:
        return memory.drawn[1]
    order = _draw(sampler, epoch, seeds)
    if memory.drawn is None:
        for _ in range(epoch):  # a sampler with a generator of its own has to catch up
            earlier = order
            order = _draw(sampler, epoch, seeds)
            if order == earlier:
                break
    memory.drawn = epoch, order
    return order


def digest_of(order: Sequence[int]) -> int:
    return zlib.crc32(array("q", order))


def _draw(sampler: Iterable[int], epoch: int, seeds: Seeds) -> Sequence[int]:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    with seeds.remembered():
        seeds.start(epoch)
        drawn = list(sampler)
    try:
        return array("q", drawn)
    except TypeError:
        hint = "pass one that yields single indices, and set batch.global_size"
        raise ConfigError.of("sampler", f"it yields {type(drawn[0]).__name__}, and not an index", hint) from None
