"""Write tensors in the files of torch's distributed checkpoint, each chunk by one of the ranks that hold it.

torch's own writer plans anew for every save, copies the whole state on every rank for a background save, and neither
checksums its files nor writes without renaming. Its reader takes these files as they are.
"""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import distcore
from distcore_torch.checkpoint import internals
from distcore_torch.checkpoint.chunks import Box, Shape, Sharded, bytes_of, chunks_of
from distcore_torch.checkpoint.internals import Entry, Place
from distcore_torch.strategy.group import ProcessGroupStrategy

METADATA = ".metadata"
#: Copies to the host are made in blocks of this size. It is a power of two, to which torch rounds pinned memory.
_BLOCK_BYTES = 32 * 2**20
#: A smaller chunk is written by the first rank that has it, so that a rank that loads opens few files.
_SMALL_BYTES = 2**16
#: What frames a tensor in a file, or the tensor's own bytes.
_Part = bytes | torch.Tensor


class _Extent(NamedTuple):
    """The bytes that a chunk would take in a file, and ``Place.elements_at``."""

    length: int
    elements_at: int | None


class _Offer(NamedTuple):
    """A tensor of which a rank could write some chunks."""

    key: str
    dtype: torch.dtype
    shape: Shape
    extents: tuple[tuple[Box, _Extent], ...]


class Writer:
    """Keeps the plan of who writes what, which holds for as long as no rank's tensors change in name or shape."""

    def __init__(self, strategy: ProcessGroupStrategy) -> None:
        self._strategy = strategy
        self._offers: list[_Offer] | None = None
        #: The chunks that this rank writes, in order.
        self._share: list[tuple[str, Box]] = []
        self._staging: list[torch.Tensor] = []
        # Only the main rank has these.
        self._offers_by_rank: dict[int, list[_Offer]] = {}
        self._metadata = b""

    def write(
        self,
        save: distcore.NewSave,
        tensors: Mapping[str, Sharded],
        note: object,
        read_notes: Callable[[list[Any]], None],
    ) -> None:
        """Add this rank's share to ``save``. On the main rank, ``read_notes`` gets every rank's small ``note``."""
        chunks = {key: chunks_of(value) for key, value in tensors.items()}
        offers = [
            _Offer(
                key, value.dtype, tuple(value.shape), tuple((box, _extent(part)) for box, part in chunks[key].items())
            )
            for key, value in tensors.items()
        ]
        is_new = offers != self._offers
        self._offers = None  # a failure must not leave the ranks with different plans
        messages = gather(self._strategy, (offers if is_new else None, note))
        answer = self._scatter(self._answer(messages, read_notes) if self._strategy.is_main else None)
        if isinstance(answer, str):
            raise distcore.DistcoreError(f"cannot save: {answer}")
        self._offers = offers
        self._share = self._share if answer is None else answer
        parts = _parts(chunks[key][box] for key, box in self._share)
        if self._share:
            content = self._copied(parts) if save.in_background else _on_host(parts)
            save.add_file(_file_of(self._strategy.environment.global_rank or 0), content)
        if self._strategy.is_main:
            save.add_file(METADATA, [self._metadata])

    def _answer(self, messages: Sequence[Any], read_notes: Callable[[list[Any]], None]) -> Sequence[object]:
        """For each rank, its new share, None if it is unchanged, or the text of an error."""
        try:
            read_notes([note for _, note in messages])
            changed = {rank: offers for rank, (offers, _) in enumerate(messages) if offers is not None}
            if not changed:
                return [None] * len(messages)
            self._offers_by_rank |= changed
            shares, entries = _plan([self._offers_by_rank[rank] for rank in range(len(messages))])
            self._metadata = internals.encode_metadata(entries)
        except Exception as error:
            return [str(error) if isinstance(error, distcore.DistcoreError) else repr(error)] * len(messages)
        return shares

    def _scatter(self, answers: Sequence[object] | None) -> Any:
        if answers is not None and len(answers) == 1:
            return answers[0]
        received = [None]
        dist.scatter_object_list(received, list(answers) if answers else None, src=0, group=self._strategy.host_group())
        return received[0]

    def _copied(self, parts: Iterable[_Part]) -> list[bytes | memoryview]:
        """Copy the parts to host memory, which is reused: getting new pages takes longer than filling them."""
        copies: list[bytes | memoryview] = []
        blocks = self._staging_blocks()
        free = torch.empty(0, device="cpu")
        is_from_device = False
        for part in parts:
            if isinstance(part, bytes):
                copies.append(part)
                continue
            is_from_device |= not part.is_cpu
            while len(part):
                free = free if len(free) else next(blocks)
                size = min(len(part), len(free))
                copies.append(free[:size].copy_(part[:size], non_blocking=True).numpy().data)
                part = part[size:]
                free = free[size:]
        if is_from_device:
            torch.accelerator.synchronize()
        return copies

    def _staging_blocks(self) -> Iterator[torch.Tensor]:
        yield from list(self._staging)
        is_pinned = self._strategy.device.type != "cpu"
        while True:
            self._staging.append(torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned))
            yield self._staging[-1]


def gather(strategy: ProcessGroupStrategy, value: object) -> list[Any]:
    """Every rank's value on the main rank, and an empty list on the others."""
    ranks = strategy.environment.world_size
    if ranks == 1:
        return [value]
    values = [None] * ranks if strategy.is_main else None
    dist.gather_object(value, values, dst=0, group=strategy.host_group())
    return values or []


def _file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _plan(offers_by_rank: Sequence[Sequence[_Offer]]) -> tuple[list[list[tuple[str, Box]]], dict[str, Entry]]:
    """Give each chunk to the least busy of the ranks that have it. Return each rank's share, and where all will lie."""
    first_offers: dict[str, _Offer] = {}
    holders: dict[tuple[str, Box], dict[int, _Extent]] = defaultdict(dict)
    for rank, offers in enumerate(offers_by_rank):
        for offer in offers:
            first = first_offers.setdefault(offer.key, offer)
            if (offer.dtype, offer.shape) != (first.dtype, first.shape):
                raise distcore.DistcoreError(f"{offer.key} has another shape or type on rank {rank} than on the others")
            for box, extent in offer.extents:
                holders[offer.key, box][rank] = extent
    shares: list[list[tuple[str, Box]]] = [[] for _ in offers_by_rank]
    sizes = [0] * len(shares)
    places: dict[str, list[tuple[Box, Place]]] = {key: [] for key in first_offers}
    for (key, box), extents in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = next(iter(extents))
        if extents[rank].length >= _SMALL_BYTES:
            rank = min(extents, key=sizes.__getitem__)
        shares[rank].append((key, box))
        places[key].append((box, Place(_file_of(rank), sizes[rank], *extents[rank])))
        sizes[rank] += extents[rank].length
    for key, offer in first_offers.items():
        if sum(math.prod(box.sizes) for box, _ in places[key]) != math.prod(offer.shape):
            raise distcore.DistcoreError(f"the ranks' parts of {key} do not make up one whole tensor")
    return shares, {key: Entry(offer.dtype, offer.shape, places[key]) for key, offer in first_offers.items()}


def _is_raw(chunk: torch.Tensor) -> bool:
    """Whether its memory is all that there is to it, unlike a sparse or a quantised tensor's."""
    return type(chunk) is torch.Tensor and not chunk.is_quantized and chunk.layout == torch.strided


def _extent(chunk: torch.Tensor) -> _Extent:
    if not _is_raw(chunk):
        return _Extent(internals.saved_size(chunk.to("cpu", copy=True)), None)
    before, after = internals.frame(chunk.dtype, tuple(chunk.shape))
    return _Extent(len(before) + chunk.nbytes + len(after), len(before))


def _parts(chunks: Iterable[torch.Tensor]) -> Iterator[_Part]:
    for chunk in chunks:
        if _is_raw(chunk):
            before, after = internals.frame(chunk.dtype, tuple(chunk.shape))
            yield from (before, bytes_of(chunk), after)
        else:
            content = io.BytesIO()
            torch.save(chunk.to("cpu", copy=True), content)
            yield content.getvalue()


def _on_host(parts: Iterable[_Part]) -> Iterator[bytes | memoryview]:
    for part in parts:
        if isinstance(part, bytes):
            yield part
        elif part.is_cpu:
            yield part.numpy().data
        else:
            yield from (block.cpu().numpy().data for block in part.split(_BLOCK_BYTES))


class BackgroundRanks:
    """The ranks over a gloo group of their own, since training goes on using the others."""

    def __init__(self, strategy: ProcessGroupStrategy) -> None:
        self._ranks = strategy.environment.world_size
        if self._ranks > 1:
            self._group = dist.new_group(backend="gloo", timeout=strategy.group_timeout)

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values
