"""The batches of a dataset that can be indexed."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.data.order import IndexBatches
from distcore.training.data.position import Item, Position
from distcore.training.lockstep import AnyEngine
from distcore.training.micro_batches import count_rows, take_rows


def read_indexed(engine: AnyEngine, dataset: object, order: IndexBatches, options: Mapping[str, Any]) -> Iterator[Item]:
    """One loader serves every epoch, so its workers start once and read ahead across the ends of epochs."""
    if len(sizes := set(engine.strategy.all_gather(order.size))) > 1:
        raise DistcoreError(
            f"the dataset has {min(sizes)} samples on one rank and {max(sizes)} on another; "
            "give every rank the whole dataset, since batches() takes this rank's share"
        )
    if order.size < (order.global_size if order.drop_last else 1):
        raise DistcoreError(
            f"a dataset of {order.size} samples gives no batch; check it, batch.global_size and drop_last"
        )
    if not len(order):
        return
    seed = random.Random(f"{order.seed}/{order.epochs.start}/{order.offset}/{order.data_rank}").getrandbits(32)
    for (epoch, places), batch in zip(
        order.spans(), engine.indexed_loader(dataset, order, seed, **options), strict=True
    ):
        if not (rows := len(places[order.data_rank :: order.data_ranks])):
            batch = take_rows(batch, slice(0, 0), count_rows(batch, engine.is_tensor), engine.is_tensor)
        after = Position(epoch + 1) if places.stop == order.size else Position(epoch, places.stop)
        yield Item(batch, rows, after, has_empty_shares=len(places) < order.data_ranks)
