"""Check that the ranks that hold one model between them have loaded the same batch."""

from __future__ import annotations

from distcore.errors import DistcoreError
from distcore.training.backend import AnyBackend
from distcore.training.batching import content
from distcore.training.batching.items import Item

#: So many batches are checked at the start of each call.
CHECKED_BATCHES = 2


def require_one_batch_for_one_model(backend: AnyBackend, item: Item) -> None:
    strategy = backend.strategy
    if strategy.plan.world_size == strategy.plan.layout.size("data") or not backend.has_values:
        return
    digests = strategy.all_gather((strategy.data_rank, content.digest(*item.batches)))
    if len(set(digests)) > strategy.plan.layout.size("data"):
        raise DistcoreError(
            "the ranks that split one model have loaded different inputs; have the dataset draw from Python's, "
            "NumPy's or the framework's global generator, which the Engine seeds, and shard a stream by "
            "strategy.data_rank"
        )
