"""Read any region of a pretrained model's tensors, and tell whether two copies of its files are the same."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

import distcore
from distcore_torch.dtensors import Region
from distcore_torch.huggingface.internals import NeedsWholeModel, Piece
from distcore_torch.huggingface.publishing import INDEX, SINGLE
from distcore_torch.safetensors_file import DTYPE_NAMES

#: A file's pages count as the process's memory until it is closed, so it is opened anew for each block of this size.
_BLOCK_ELEMENTS = 4 << 20
SHARD_BYTES = 5 * 10**9
#: The options that a save records. A token is not among them.
_RECORDED_OPTIONS = ("cache_dir", "revision", "subfolder")
_SHA_256 = re.compile(r"[0-9a-f]{64}")


class Checkpoint:
    """The safetensors files of a folder or of a repository on the Hub. Only their headers are read at first."""

    def __init__(self, name: str, hub_options: Mapping[str, Any]) -> None:
        #: The repository, or the folder's whole path.
        self.name = os.path.realpath(name) if os.path.isdir(name) else name
        self._options = {key: os.fspath(hub_options[key]) for key in _RECORDED_OPTIONS if hub_options.get(key)}
        self._files = _find_files(self.name, hub_options)
        self._paths: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}
        type_names = []
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118  # it is not a mapping
                        self._paths[key] = path
                        self.shapes[key] = file.get_slice(key).get_shape()
                        type_names.append(file.get_slice(key).get_dtype())
            except (OSError, SafetensorError) as error:
                raise distcore.DistcoreError(f"cannot read {path}: {error}; copy or download it again") from error
        floats = {text: dtype for dtype, text in DTYPE_NAMES.items() if dtype.is_floating_point and dtype.itemsize > 1}
        #: The type of the first floating-point tensor.
        self.dtype = next((floats[text] for text in type_names if text in floats), torch.float32)
        #: Equal for two ranks that see the very same files, which then need not be compared.
        self.stamp = self._stamp()

    def read(self, pieces: Sequence[Piece], wanted: Region) -> Iterator[tuple[Region, torch.Tensor]]:
        """Blocks of the tensor that ``pieces`` make up, each with its place within ``wanted``."""
        for piece in pieces:
            pairs = zip(piece.region, wanted, strict=True)
            overlap = [slice(max(own.start, other.start), min(own.stop, other.stop)) for own, other in pairs]
            if any(axis.start >= axis.stop for axis in overlap):
                continue
            shape = self.shapes[piece.key]
            first_axis = len(overlap) - len(shape)  # where the stored tensor's own dimensions begin
            for block in _split(overlap, first_axis, max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)):
                with safe_open(self._paths[piece.key], "pt") as file:
                    index = _within(block, piece.region)[first_axis:]
                    values = file.get_slice(piece.key)[index] if index else file.get_tensor(piece.key)
                    yield _within(block, wanted), values

    def _stamp(self) -> tuple[tuple[int, int, int], ...]:
        return tuple((status.st_ino, status.st_size, status.st_mtime_ns) for status in map(os.stat, self._files))

    def is_unchanged(self) -> bool:
        """Whether the files are still those that were opened."""
        return self._stamp() == self.stamp

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the files' content. It reads them all, unless they are in the Hub's cache."""
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256(" ".join(sorted(pool.map(_sha256, self._files))).encode()).hexdigest()

    def describe(self) -> dict[str, Any]:
        """What ``find_again`` needs, as plain data."""
        return {"name": self.name, "options": self._options, "digest": self.digest, "stamp": self.stamp}

    def _matches(self, described: Mapping[str, Any]) -> bool:
        return self.is_unchanged() and (self.stamp == described["stamp"] or self.digest == described["digest"])

    @staticmethod
    def find_again(described: Mapping[str, Any], at_hand: Sequence[Checkpoint]) -> Checkpoint:
        """The files that a save refers to: those of ``at_hand`` that are the same, or else those that it names."""
        problem = "have changed since"
        try:
            for source in at_hand:
                if source._matches(described):
                    return source
            source = Checkpoint(described["name"], described["options"])
            if source._matches(described):
                return source
        except (OSError, ValueError, NeedsWholeModel, distcore.DistcoreError):
            problem = "cannot be read"
        revision = described["options"].get("revision")
        name = f"{described['name']} at revision {revision}" if revision else described["name"]
        raise distcore.DistcoreError(
            f"its frozen weights are in the files of {name}, which {problem}; "
            "put those files back, or give pretrained() a copy of them"
        )


@dataclass(frozen=True, eq=False)
class PieceReader:
    """Reads the one tensor of a model that some of a checkpoint's tensors make up."""

    source: Checkpoint
    pieces: Sequence[Piece]

    def describe(self) -> list[tuple[str, list[tuple[int, int]]]]:
        return [(piece.key, [(axis.start, axis.stop) for axis in piece.region]) for piece in self.pieces]

    @staticmethod
    def from_description(source: Checkpoint, pieces: Sequence[tuple[str, Sequence[tuple[int, int]]]]) -> PieceReader:
        return PieceReader(source, [Piece(key, tuple(slice(*axis) for axis in region)) for key, region in pieces])

    def __call__(self, wanted: Region) -> Iterator[tuple[Region, torch.Tensor]]:
        return self.source.read(self.pieces, wanted)


def _split(region: Sequence[slice], axis: int, rows: int) -> list[Region]:
    if not region:
        return [()]
    starts = range(region[axis].start, region[axis].stop, rows)
    end = region[axis].stop
    return [(*region[:axis], slice(start, min(start + rows, end)), *region[axis + 1 :]) for start in starts]


def _within(inner: Region, outer: Region) -> Region:
    return tuple(
        slice(own.start - whole.start, own.stop - whole.start) for own, whole in zip(inner, outer, strict=True)
    )


def _sha256(path: str) -> str:
    blob = Path(path).resolve()
    if blob.parent.name == "blobs" and _SHA_256.fullmatch(blob.name):  # the Hub's cache names a file so
        return blob.name
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def resolve_commit(name: str, hub_options: Mapping[str, Any]) -> str | None:
    """The commit that a repository's revision now stands for, if it has a config."""
    from transformers.utils.hub import cached_file, extract_commit_hash

    config = cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False, **hub_options)
    commit: str | None = extract_commit_hash(config, None)
    return commit


def _find_files(name: str, hub_options: Mapping[str, Any]) -> list[str]:
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    single = cached_file(name, SINGLE, _raise_exceptions_for_missing_entries=False, **hub_options)
    if single:
        return [single]
    index = cached_file(name, INDEX, _raise_exceptions_for_missing_entries=False, **hub_options)
    if index:
        return list(get_checkpoint_shard_files(name, index, **hub_options)[0])
    raise NeedsWholeModel("it has no safetensors files")
