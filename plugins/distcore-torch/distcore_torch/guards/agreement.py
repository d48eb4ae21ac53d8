"""Find out whether the ranks have the same value, or are about to make the same call, by one sum of two numbers."""

from __future__ import annotations

import zlib

import distcore

#: Small enough that the sum of the ranks' squared checksums is exact in float64.
CHECKSUM_MODULUS = 65521


def checksum_of(value: object) -> int:
    return zlib.crc32(repr(value).encode()) % CHECKSUM_MODULUS


def are_all_equal(total: float, squares: float, count: int) -> bool:
    """Whether ``count`` integers with this sum and this sum of squares have no variance."""
    return int(total) ** 2 == count * int(squares)


def all_have(workers: distcore.Workers, value: object) -> bool:
    """Whether every rank has passed a value with the same ``repr``. It is a collective."""
    checksum = checksum_of(value)
    total, squares = workers.sum_over_ranks([checksum, checksum**2])
    return are_all_equal(total, squares, workers.plan.world_size)


def differing_calls(
    workers: distcore.Workers, position: int, call: str | None, expected: str | None
) -> list[str | None]:
    """Each rank's call at the first position where they differ; empty if they do not. It is a collective.

    Args:
        workers: The job's workers.
        position: The number of calls that this rank has made.
        call: The one at which it has stopped.
        expected: The one that a rank would have made at this position without stopping.
    """
    if all_have(workers, (position, call)):
        return []
    stops = workers.all_gather((position, call, expected))
    first, _, usual = min(stops, key=lambda stop: stop[0])
    return [reached if stopped_at == first else usual for stopped_at, reached, _ in stops]
