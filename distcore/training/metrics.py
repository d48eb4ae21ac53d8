"""How fast the recent steps were."""

from __future__ import annotations

import resource
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_RECENT_STEPS = 50


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Means over the last 50 steps, without the time spent saving and evaluating. All are 0 before the first step."""

    #: The time from one update to the next on this rank.
    seconds_per_step: float
    #: The share of that time, from 0 to 1, that this rank spent waiting for its next batch.
    data_wait_fraction: float
    #: The samples that the whole job trains on in a second.
    samples_per_second: float
    #: The loss weight that the whole job trains on in a second: tokens, where the loss function counts those.
    weight_per_second: float
    #: The most memory that this rank has held on its device; on a CPU, the process's peak resident size.
    peak_memory_bytes: int

    def __str__(self) -> str:
        rates = f"{self.samples_per_second:,.1f} samples/s"
        if self.weight_per_second != self.samples_per_second:
            rates += f", loss weight {self.weight_per_second:,.0f}/s"
        return (
            f"{self.seconds_per_step:.3g} s/step, {rates}, {self.data_wait_fraction:.0%} waiting for data, "
            f"peak memory {self.peak_memory_bytes / 2**30:.2f} GiB"
        )


class StepTimer:
    """Times an Engine's steps. Without ``engine.batches``, the time between two steps counts as waiting for data."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float, float]] = deque(maxlen=_RECENT_STEPS)
        self._started: float | None = None
        self._waited: float | None = None

    def begin_step(self) -> None:
        now = time.perf_counter()
        self._started = self._started or now
        if self._waited is None:
            self._waited = now - self._started

    def waited_since(self, start: float) -> None:
        self._started = self._started or start
        self._waited = (self._waited or 0.0) + time.perf_counter() - start

    def end_step(self, samples: float, weight: float) -> None:
        now = time.perf_counter()
        self._recent.append((now - (self._started or now), self._waited or 0.0, samples, weight))
        self._started = now
        self._waited = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        started = self._started
        waited = self._waited
        try:
            yield
        finally:
            self._started = started and started + time.perf_counter() - start
            self._waited = waited

    def metrics(self, peak_memory_bytes: int) -> Metrics:
        seconds, waited, samples, weight = (sum(step[column] for step in self._recent) for column in range(4))
        return Metrics(
            seconds_per_step=seconds and seconds / len(self._recent),
            data_wait_fraction=seconds and waited / seconds,
            samples_per_second=seconds and samples / seconds,
            weight_per_second=seconds and weight / seconds,
            peak_memory_bytes=peak_memory_bytes,
        )


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
