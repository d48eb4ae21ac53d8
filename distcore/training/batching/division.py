"""How a global batch is divided into micro-batches, and those among the data ranks."""

from __future__ import annotations

from typing import NamedTuple

from distcore.plan.resolved import Plan


class Share(NamedTuple):
    """One data rank's consecutive micro-batches of a global batch."""

    #: The number of the first of them, among all the micro-batches of the global batch.
    first: int
    #: Their samples are those from ``start`` to ``stop`` of the global batch.
    start: int
    stop: int
    sizes: list[int]
    #: Whether some data rank has no sample.
    has_empty_shares: bool
    #: Whether the data ranks have different numbers of micro-batches.
    is_uneven: bool


class Division:
    """A full batch is cut every ``micro_size`` samples. So is a short one, if the config sets that size.

    Otherwise the size only follows from the world's, and a short batch is spread evenly, which leaves fewer ranks idle.
    """

    def __init__(self, plan: Plan, data_rank: int) -> None:
        self.data_rank = data_rank
        self.data_ranks = plan.layout.size("data")
        #: The micro-batches that each data rank runs in a full step.
        self.passes = (plan.batch.accumulation or 1) * plan.parallel.micro_batch_num
        #: The samples that each data rank has in a full step, where the config says.
        self.full_share = plan.batch.micro_size and plan.batch.micro_size * self.passes
        self._fixed_size = plan.batch.micro_size if plan.is_set("batch.micro_size") else None
        self._shares: dict[int, Share] = {}
        self._sizes: dict[int, list[int]] = {}

    def share_of(self, samples: int) -> Share:
        """This data rank's share of a global batch of that many samples."""
        if samples not in self._shares:
            sizes = self._cut(samples, self.passes * self.data_ranks)
            counts = _even_sizes(len(sizes), self.data_ranks)
            first = sum(counts[: self.data_rank])
            own = sizes[first : first + counts[self.data_rank]]
            start = sum(sizes[:first])
            has_empty_shares = min(counts) == 0
            self._shares[samples] = Share(first, start, start + sum(own), own, has_empty_shares, len(set(counts)) > 1)
        return self._shares[samples]

    def sizes_in(self, rows: int) -> list[int]:
        """The sizes of the micro-batches in a share of that many samples."""
        if rows not in self._sizes:
            self._sizes[rows] = self._cut(rows, self.passes)
        return self._sizes[rows]

    def _cut(self, samples: int, most_parts: int) -> list[int]:
        if self._fixed_size is None:
            return _even_sizes(samples, min(most_parts, samples)) if samples else []
        return sizes_up_to(self._fixed_size, samples)


def sizes_up_to(size: int, samples: int) -> list[int]:
    full, rest = divmod(samples, size)
    return [size] * full + ([rest] if rest else [])


def _even_sizes(total: int, parts: int) -> list[int]:
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)
