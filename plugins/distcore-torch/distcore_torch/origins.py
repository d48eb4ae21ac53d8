"""Where an Engine's pretrained weights come from: one revision for all ranks, and files that a save can refer to."""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch.stored import StoredTensor

_CURRENT: ContextVar[Origins | None] = ContextVar("origins", default=None)


class Files(Protocol):
    """A pretrained model's files, as this rank sees them."""

    name: str

    @property
    def stamp(self) -> Hashable: ...

    @property
    def digest(self) -> str: ...


class _SharedRead(NamedTuple):
    files: Files
    config: int


class Origins:
    """What ``pretrained()`` learns from the Engine that is calling the factory, and what it reports back."""

    def __init__(self, strategy: distcore.Strategy, has_values: bool) -> None:
        self._strategy = strategy
        #: Whether the job will make every weight fp32.
        self.is_fp32 = strategy.plan.precision == "fp32"
        #: False in a rehearsal, which reads no weights and has no other ranks to agree with.
        self.has_values = has_values
        #: What each of the model's parameters was read from. The parameter may have been changed since.
        self.stored: dict[str, StoredTensor] = {}
        self._offers: dict[nn.Parameter, StoredTensor] = {}
        self._shared_reads: list[_SharedRead] = []
        self._key = ""

    @staticmethod
    def current() -> Origins | None:
        """Return None unless an Engine is being built."""
        return _CURRENT.get()

    @contextmanager
    def recording(self, factory: Callable[[], nn.Module]) -> Iterator[Callable[[], nn.Module]]:
        """The context in which to lay out the model of the function that it yields. It is a collective."""

        def make_model() -> nn.Module:
            self._shared_reads.clear()  # a rank may call the factory twice
            token = _CURRENT.set(self)
            try:
                model = factory()
                self.stored.clear()
                for name, parameter in model.named_parameters():
                    if parameter in self._offers:
                        self.stored[name] = self._offers[parameter]
                return model
            finally:
                _CURRENT.reset(token)
                self._offers.clear()

        if self.has_values:
            self._key = self._strategy.broadcast(uuid.uuid4().hex)
        yield make_model
        if self.has_values:
            self._require_same_files()

    def offer(self, parameter: nn.Parameter, stored: StoredTensor) -> None:
        self._offers[parameter] = stored

    def note_shared_read(self, files: Files, config: str) -> None:
        """Say that each rank is going to read its own share of these files."""
        self._shared_reads.append(_SharedRead(files, zlib.crc32(config.encode())))

    def from_main_rank(self, question: str, answer: Callable[[], str]) -> str:
        """The main rank's ``answer()``. It goes through the store, since a factory is no place for a collective."""
        if not self.has_values or self._strategy.environment.world_size == 1:
            return answer()
        assert dist.group.WORLD is not None
        store = dist.group.WORLD.get_group_store()
        key = f"distcore/origins/{self._key}/{question}"
        if self._strategy.is_main and not store.check([key]):
            text = ""
            try:
                text = answer()
            finally:
                store.set(key, text)  # after a failure, the others go on to meet it themselves
        return store.get(key).decode()

    def _require_same_files(self) -> None:
        strategy = self._strategy
        names = zlib.crc32(repr(list(self.stored)).encode())
        by_rank = strategy.all_gather((names, [(read.files.stamp, read.config) for read in self._shared_reads]))
        if any(other != names for other, _ in by_rank):
            self.stored.clear()
        copies = [reads for _, reads in by_rank]
        if all(reads == copies[0] for reads in copies):
            return
        # Nodes have copies of their own. The first rank that sees each copy reads it through.
        own = None
        if copies.index(copies[strategy.environment.global_rank or 0]) == strategy.environment.global_rank:
            own = [(read.files.digest, read.config) for read in self._shared_reads]
        contents = strategy.all_gather(own)
        for rank, content in enumerate(contents):
            if content is not None and content != contents[0]:
                name = " and ".join(read.files.name for read in self._shared_reads) or "the pretrained model"
                raise distcore.DistcoreError(
                    f"rank {rank}'s copy of {name} differs from rank 0's, and each rank reads its share of the weights "
                    "from its own; make the copies the same, or use a folder that all nodes share"
                )
