"""Work that may fail on one rank, and must then fail on all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import distcore


@contextmanager
def together(strategy: distcore.Strategy, action: str) -> Iterator[None]:
    """End the block with a barrier, at which a failure on any rank is raised on every rank."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    cause = str(failure) if isinstance(failure, distcore.DistcoreError) else f"{type(failure).__name__}: {failure}"
    causes = strategy.all_gather(cause if failure else None)
    for rank, first in enumerate(causes):
        if first is not None:
            where = "" if all(causes) else f" on rank {rank}"
            raise distcore.DistcoreError(f"cannot {action}{where}: {first}") from failure
