"""The batches of a dataset that can only be iterated over."""

from __future__ import annotations

import copy
import itertools
import random
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.data.position import Item, Position
from distcore.training.lockstep import AnyEngine, borrow
from distcore.training.micro_batches import count_rows, take_rows


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Each data rank reads a stream of its own; or with ``is_split``, all read the same and keep their shares."""

    engine: AnyEngine
    dataset: Any
    batch_size: int | None
    is_split: bool
    drop_last: bool
    seed: int
    options: Mapping[str, Any]

    def read(self, start: Position, end_epoch: int) -> Iterator[Item]:
        for epoch in range(start.epoch, end_epoch):
            yield from self._read_epoch(start if epoch == start.epoch else Position(epoch))

    def _read_epoch(self, position: Position) -> Iterator[Item]:
        """Go on until every rank has run out. Meanwhile, a rank that has run out gets batches with no rows."""
        engine = self.engine
        own_batches = self._own_batches(position)
        empty = None
        for number in itertools.count():
            batch, position = next(own_batches, (None, position._replace(is_exhausted=True)))
            rows = 0 if batch is None else count_rows(batch, engine.is_tensor)
            if batch is not None and empty is None:
                empty = take_rows(batch, slice(0, 0), rows, engine.is_tensor)
            states = engine.strategy.all_gather((rows > 0, empty is not None, position.offset > 0))
            if not any(has_rows for has_rows, _, _ in states):
                if not any(has_begun for _, _, has_begun in states):
                    raise DistcoreError(
                        f"the stream gave no batch in epoch {position.epoch}; it must start again each time that it is "
                        "iterated over, which a generator object does not"
                    )
                return
            if not all(has_example for _, has_example, _ in states):
                empty = borrow(engine, empty, lender=[has_rows for has_rows, _, _ in states].index(True))
            if number == 0 and not self.is_split:
                self._warn_if_ranks_read_the_same(batch)
            has_empty_shares = not all(has_rows for has_rows, _, _ in states)
            yield Item(empty if batch is None else batch, rows, position, has_empty_shares)

    def _own_batches(self, start: Position) -> Iterator[tuple[Any, Position]]:
        if start.is_exhausted:
            return
        engine = self.engine
        data_rank = self.engine.strategy.data_rank or 0
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(start.epoch)
        seed = random.Random(f"{self.seed}/{start.epoch}/{0 if self.is_split else data_rank}").getrandbits(32)
        loader = engine.stream_loader(self.dataset, self.batch_size, seed, **self.options)
        workers = self.options.get("num_workers") or 0
        if start.offset and max(workers, 1) != max(start.workers, 1):
            raise DistcoreError(
                f"the checkpoint is in the middle of a stream that {start.workers} loader workers read, and the order "
                f"of its samples depends on their number; pass num_workers={start.workers}"
            )
        # Workers advance copies of the dataset, so its own state says nothing when there are any.
        owner: Any = loader if workers else self.dataset
        is_stateful = hasattr(owner, "state_dict")
        is_restored = is_stateful and start.state is not None and start.workers == workers
        if is_restored:
            owner.load_state_dict(copy.deepcopy(start.state))
        elif start.offset:
            engine.warn_once(
                f"the stream is read again up to batch {start.offset} to resume; to avoid that, give it "
                "state_dict() and load_state_dict()" + (", and read it without workers" if workers else "")
            )
        batches = itertools.islice(loader, 0 if is_restored else start.offset, None)
        read_ahead: list[Any] = []
        for offset in itertools.count(start.offset + 1):
            if (batch := read_ahead.pop() if read_ahead else next(batches, None)) is None:
                return
            rows = count_rows(batch, engine.is_tensor)
            is_short = rows < (self.batch_size or 0)
            if is_short and self.drop_last:
                continue
            if self.is_split:
                share = slice(data_rank, None, engine.strategy.plan.layout.size("data"))
                batch = take_rows(batch, share, rows, engine.is_tensor)
            state = copy.deepcopy(owner.state_dict()) if is_stateful else None
            # If a short batch is the last, the loader has run the stream out, which may have reset the stream's state.
            # But a collate function that drops or packs samples also makes short batches, so look for another.
            may_be_last = is_short and not workers
            read_ahead += itertools.islice(batches, 1) if may_be_last else ()
            yield batch, Position(start.epoch, offset, state, workers, is_exhausted=may_be_last and not read_ahead)

    def _warn_if_ranks_read_the_same(self, batch: object) -> None:
        strategy = self.engine.strategy
        if strategy.plan.layout.size("data") > 1:
            values = [tensor.tolist() for tensor in self.engine.tensors_in(batch)]
            if len(set(strategy.all_gather(zlib.crc32(repr(values).encode())))) == 1:
                self.engine.warn_once(
                    "every data rank got the same first batch from the stream, so the job may train on each sample "
                    "several times; shard the stream by strategy.data_rank, or pass split_stream=True to batches()"
                )
