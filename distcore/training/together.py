"""Work that may fail on one rank, and must then fail on all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from distcore.errors import DistcoreError

T = TypeVar("T")


class Ranks(Protocol):
    """Something over which the ranks can exchange small values, such as a Strategy."""

    def all_gather(self, value: T) -> list[T]: ...


@contextmanager
def together(ranks: Ranks, action: str) -> Iterator[None]:
    """End the block with a barrier, at which a failure on any rank is raised on every rank."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    cause = str(failure) if isinstance(failure, DistcoreError) else f"{type(failure).__name__}: {failure}"
    causes = ranks.all_gather(cause if failure else None)
    for rank, first in enumerate(causes):
        if first is not None:
            where = "" if all(causes) else f" on rank {rank}"
            raise DistcoreError(f"cannot {action}{where}: {first}") from failure
