"""One global batch's data on its way from a loader to a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distcore.training.batching.position import Position
from distcore.training.batching.splitting import Form


@dataclass
class Outlook:
    """Whether the ranks' streams have another batch. The sums ride on the step's exchange, if there is a step."""

    has_next: bool
    sums: Sequence[float] | None = None

    def numbers(self) -> list[float]:
        return [float(self.has_next), float(not self.has_next)]


class Note(NamedTuple):
    """What a step needs to know of the batch that it trains on."""

    #: One for each collated batch.
    forms: list[Form]
    #: The number of this rank's first micro-batch in the global batch.
    first: int
    #: Whether some data rank has no sample of this global batch.
    has_empty_shares: bool
    epoch: int
    #: The position once it has been trained on.
    after: Position
    outlook: Outlook | None = None


class Item(NamedTuple):
    #: This rank's micro-batches; or its whole share, which may have no rows.
    batches: list[Any]
    is_whole: bool
    note: Note
