"""What training needs of a Strategy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import ClassVar, Protocol, TypeVar

from distcore.cluster.environment import ClusterEnvironment
from distcore.plan.resolved import Plan
from distcore.supervision.stop_vote import StopVote
from distcore.training.batching.readings import Readings

T = TypeVar("T")


class Workers(Protocol):
    """The job's workers, as one of them sees them. Every ``Strategy`` is one, and documents these members."""

    name: ClassVar[str]
    plan: Plan
    environment: ClusterEnvironment
    is_failing: bool
    _stop_vote: StopVote
    _readings: Readings
    _before_teardown: ExitStack

    @property
    def is_set_up(self) -> bool: ...

    @property
    def is_main(self) -> bool: ...

    @property
    def data_rank(self) -> int | None: ...

    def require_setup(self, what: str) -> None: ...

    def barrier(self) -> None: ...

    def all_gather(self, value: T) -> list[T]: ...

    def broadcast(self, value: T, source: int = 0) -> T: ...

    def all_reduce(self, value: float, op: str = "sum") -> float: ...

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]: ...

    def should_stop(self) -> bool: ...

    def stop_polling(self) -> None: ...
