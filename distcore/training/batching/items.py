"""One global batch's data on its way from a loader to a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from distcore.training.batching.position import Position
from distcore.training.batching.splitting import Form


@dataclass
class Outlook:
    """Whether the ranks' streams have another batch. The sums ride on the step's exchange, if there is a step."""

    #: The micro-batches in this rank's next batch; 0 if there is none.
    passes: int
    sums: Sequence[float] | None = None
    SIZE: ClassVar[int] = 4

    def numbers(self) -> list[float]:
        """Their sums are the ranks with a batch, those without, and what shows whether all have as many passes."""
        return [float(self.passes > 0), float(self.passes == 0), self.passes, self.passes**2]


class Note(NamedTuple):
    """What a step needs to know of the batch that it trains on."""

    #: One for each collated batch.
    forms: list[Form]
    #: The number of this rank's first micro-batch in the global batch.
    first: int
    #: Whether some data rank has no sample of this global batch.
    has_empty_shares: bool
    #: Whether the data ranks have different numbers of micro-batches.
    is_uneven: bool
    epoch: int
    #: The position once it has been trained on.
    after: Position
    outlook: Outlook | None = None


class Item(NamedTuple):
    #: This rank's micro-batches; or its whole share, which may have no rows.
    batches: list[Any]
    is_whole: bool
    note: Note
