"""The batches of a dataset that can be indexed."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from distcore.errors import ConfigError, DistcoreError
from distcore.training.batching import position as names
from distcore.training.batching.fetching import Fetching, Keys, Task, TaskRunner, only
from distcore.training.batching.items import Item, Note
from distcore.training.batching.position import Entry, Position
from distcore.training.data import sampling
from distcore.training.data.fingerprints import Fingerprint
from distcore.training.data.order import Grown, Listed, Order, Permutation
from distcore.training.data.source import Source, has_name
from distcore.training.randomness import Seeds

#: About so many of a rank's indices are computed at once.
_BLOCK = 8192


class _Epoch(NamedTuple):
    start: Position
    order: Order
    size: int


class IndexedSource(Source):
    """Every rank has the whole dataset, and loads its share of each global batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dataset = self._request.dataset
        self._size = len(self._dataset)
        self._global_size = self._strategy.plan.batch.global_size or 1
        self._fingerprint = Fingerprint(self._backend, self._request)
        self._identity: Mapping[str, Any] | None = None
        self._epoch_told: int | None = None
        self.name = self._name_for(self._size)

    def _name_for(self, size: int) -> str:
        if self._request.sampler is not None:
            return names.SAMPLED.format(size=size, seed=self._request.seed)
        if self._request.shuffle:
            return names.SHUFFLED.format(size=size, seed=self._request.seed)
        return names.IN_ORDER.format(size=size)

    # Which data it is

    def identity(self) -> Mapping[str, Any]:
        if self._identity is None:
            memory = self._memories.of(self._dataset)
            is_known = memory.identity is not None and memory.identity["size"] == self._size
            if not self._is_true_everywhere(is_known):
                memory.identity = self._agreed_identity()
            assert memory.identity is not None
            self._identity = memory.identity
        return self._identity

    def _agreed_identity(self) -> Mapping[str, Any]:
        smallest = int(self._strategy.all_reduce(self._size, "min"))
        if not self._is_true_everywhere(self._size == smallest):
            largest = int(self._strategy.all_reduce(self._size, "max"))
            raise DistcoreError(
                f"the dataset has {smallest} samples on one rank and {largest} on another; "
                "give every rank the whole dataset, since the Engine takes this rank's share"
            )
        if self._size < (self._global_size if self._request.drop_last and self._request.sampler is None else 1):
            raise DistcoreError(
                f"a dataset of {self._size} samples gives no batch; check it, batch.global_size and drop_last"
            )
        self._tell_epoch(0)
        own = self._fingerprint.take(self._size)
        mains = self._strategy.broadcast(own)
        if not self._is_true_everywhere(self._fingerprint.are_alike(own, mains)):
            raise DistcoreError(
                "the dataset holds other samples on one rank than on another, so some would be trained on twice and "
                "some never; give every rank the same dataset: seed a random split or shuffle, and sort a list of files"
            )
        return mains

    def recognise(self, entries: Mapping[str, Entry]) -> str | None:
        own = self.identity()
        candidates = {name: entry.identity for name, entry in entries.items() if has_name(name, self.name)}
        if not candidates:
            return None
        alike = (name for name, other in candidates.items() if other is None or self._fingerprint.are_alike(own, other))
        return self._strategy.broadcast(next(alike, None))

    def grown_from(self, entries: Mapping[str, Entry]) -> tuple[str, Position] | None:
        for name, entry in reversed(list(entries.items())):
            size = entry.identity.get("size", self._size) if entry.identity else self._size
            if entry.identity and size < self._size and has_name(name, self._name_for(size)):
                self._tell_epoch(0)
                if self._strategy.broadcast(self._fingerprint.are_alike(self._fingerprint.take(size), entry.identity)):
                    position = entry.position
                    if position.offset:
                        position = position._replace(earlier_sizes=(*position.earlier_sizes, size))
                    return name, position
        return None

    # Its batches

    def count(self, start: Position, end_epoch: int) -> int:
        if start.epoch >= end_epoch:
            return 0
        sampler: Any = self._request.sampler
        size = self._size if sampler is None else len(sampler)
        later_epochs = end_epoch - start.epoch - 1
        return len(self._starts(start.offset, size)) + later_epochs * len(self._starts(0, size))

    def _starts(self, offset: int, size: int) -> range:
        """The place in an epoch's order at which each of its remaining global batches starts."""
        last = size - self._global_size if self._request.drop_last else size - 1
        return range(offset, last + 1, self._global_size)

    def read(self, start: Position, end_epoch: int, name: str, other_world: int | None = None) -> Iterator[Item]:
        self.identity()
        runner = TaskRunner(
            loaders=self._backend.loaders,
            collator=self._request.collator(self._backend.loaders),
            seeds=self._seeds.within(name),
            wants_whole=self._wants_whole,
        )

        def starts() -> Iterator[Position]:
            return (start if epoch == start.epoch else Position(epoch) for epoch in range(start.epoch, end_epoch))

        if self._request.sampler is None and not hasattr(self._dataset, "set_epoch"):
            # One loader serves every epoch, so its workers start once and read ahead across the ends of epochs.
            yield from self._load(runner, lambda: map(self._epoch_from, starts()), self.count(start, end_epoch))
            return
        for epoch in map(self._epoch_from, starts()):
            self._tell_epoch(epoch.start.epoch)
            yield from self._load(runner, [epoch].__iter__, len(self._starts(epoch.start.offset, epoch.size)))

    def _tell_epoch(self, epoch: int) -> None:
        if epoch != self._epoch_told and hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
            self._epoch_told = epoch

    def _epoch_from(self, start: Position) -> _Epoch:
        request = self._request
        seed = f"{request.seed}/{start.epoch}"
        if request.sampler is not None:
            return self._sampled_epoch(start)
        if not request.shuffle:
            return _Epoch(start, Listed(range(self._size)), self._size)
        if start.earlier_sizes:
            return _Epoch(start, Grown([*start.earlier_sizes, self._size], seed), self._size)
        return _Epoch(start, Permutation(self._size, seed), self._size)

    def _sampled_epoch(self, start: Position) -> _Epoch:
        sampler = self._request.sampler
        assert sampler is not None
        seeds = Seeds(tuple(self._backend.random_generators().values()), f"sampler/{self._request.seed}")
        order = sampling.order_of_epoch(sampler, start.epoch, seeds, self._memories.of(sampler))
        digest = sampling.digest_of(order)
        if not self._is_true_everywhere(digest == self._strategy.broadcast(digest)):
            hint = "pass one that gives the whole order, which the Engine divides, and seed any generator of its own"
            raise ConfigError.of("sampler", "it gives each rank other indices", hint)
        if start.offset and digest != start.order and self._request.exact_resume:
            hint = "make it as the job that saved did, and seed any generator of its own; or pass exact_resume=False"
            raise ConfigError.of("sampler", f"it no longer gives the order in which epoch {start.epoch} began", hint)
        if not self._starts(0, len(order)):
            raise ConfigError.of("sampler", f"its {len(order)} indices give no batch", "check it, and drop_last")
        return _Epoch(start._replace(order=digest), Listed(order), len(order))

    def _load(self, runner: TaskRunner, epochs: Callable[[], Iterator[_Epoch]], count: int) -> Iterator[Item]:
        if not count:
            return
        first = next(epochs()).start
        seed = random.Random(f"{self._request.seed}/{first.epoch}/{first.offset}/{self._division.data_rank}")
        keys = Keys(functools.partial(self._tasks, epochs), count)
        options = {**self._request.loader_options, "collate_fn": only}
        loader = self._backend.loaders.indexed(Fetching(self._dataset, runner), keys, seed.getrandbits(32), options)
        for (epoch, place, is_last), (batches, sealed) in zip(self._places(epochs), loader, strict=True):
            share = self._division.share_of(min(self._global_size, epoch.size - place))
            begun = epoch.start
            after = Position(begun.epoch, place + self._global_size, begun.earlier_sizes, begun.order)
            if is_last:
                after = Position(begun.epoch + 1)
            batches, forms = self._received(batches, sealed.value)
            if batches or not share.sizes:
                yield Item(
                    batches,
                    self._wants_whole,
                    Note(forms, share.first, share.has_empty_shares, share.is_uneven, begun.epoch, after),
                )

    def _places(self, epochs: Callable[[], Iterator[_Epoch]]) -> Iterator[tuple[_Epoch, int, bool]]:
        """For each global batch: its epoch, where it starts in that epoch's order, and whether it is the last."""
        for epoch in epochs():
            starts = self._starts(epoch.start.offset, epoch.size)
            for place in starts:
                yield epoch, place, place == starts[-1]

    def _tasks(self, epochs: Callable[[], Iterator[_Epoch]]) -> Iterator[Task]:
        steps_in_block = max(_BLOCK * self._division.data_ranks // self._global_size, 1)
        for epoch in epochs():
            starts = self._starts(epoch.start.offset, epoch.size)
            for block in range(0, len(starts), steps_in_block):
                yield from self._block_of_tasks(epoch, starts[block : block + steps_in_block])

    def _block_of_tasks(self, epoch: _Epoch, starts: range) -> Iterator[Task]:
        shares = [self._division.share_of(min(self._global_size, epoch.size - place)) for place in starts]
        spans = [
            range(place + share.start, place + share.stop) or range(place, place + 1)
            for place, share in zip(starts, shares, strict=True)
        ]
        indices = epoch.order.take(spans)
        taken = 0
        for place, share, span in zip(starts, shares, spans, strict=True):
            yield Task(f"{epoch.start.epoch}/{place}", share.first, share.sizes, indices[taken : taken + len(span)])
            taken += len(span)
