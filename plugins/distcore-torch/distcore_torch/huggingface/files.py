"""Read any region of a checkpoint's tensors, and write a checkpoint tensor by tensor."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

import distcore
from distcore_torch.dtensors import Region
from distcore_torch.huggingface.internals import NeedsWholeModel, Piece

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
#: A file's pages count as the process's memory until it is closed, so it is opened anew for each block of this size.
_BLOCK_ELEMENTS = 4 << 20
SHARD_BYTES = 5 * 10**9
#: What the safetensors format calls each type.
DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
}


class Checkpoint:
    """The safetensors files of a folder or of a repository on the Hub. Only their headers are read at first."""

    def __init__(self, name: str, hub_options: Mapping[str, Any]) -> None:
        self._paths: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}
        type_names = []
        for path in _find_files(name, hub_options):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118  # it is not a mapping
                        self._paths[key] = path
                        self.shapes[key] = file.get_slice(key).get_shape()
                        type_names.append(file.get_slice(key).get_dtype())
            except (OSError, SafetensorError) as error:
                raise distcore.DistcoreError(f"cannot read {path}: {error}; copy or download it again") from error
        floats = {text: dtype for dtype, text in DTYPE_NAMES.items() if dtype.is_floating_point}
        #: The type of the first floating-point tensor.
        self.dtype = next((floats[text] for text in type_names if text in floats), torch.float32)

    def read(self, pieces: Sequence[Piece], wanted: Region) -> Iterator[tuple[Region, torch.Tensor]]:
        """Blocks of the tensor that ``pieces`` make up, each with its place within ``wanted``."""
        for piece in pieces:
            overlap = [
                slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(piece.region, wanted, strict=True)
            ]
            if any(each.start >= each.stop for each in overlap):
                continue
            shape = self.shapes[piece.key]
            axis = len(overlap) - len(shape)  # where the stored tensor's own dimensions begin
            for block in _split(overlap, axis, max(_BLOCK_ELEMENTS // math.prod(shape[1:]), 1)):
                with safe_open(self._paths[piece.key], "pt") as file:
                    index = _within(block, piece.region)[axis:]
                    values = file.get_slice(piece.key)[index] if index else file.get_tensor(piece.key)
                    yield _within(block, wanted), values


def _split(region: Sequence[slice], axis: int, rows: int) -> list[Region]:
    if not region:
        return [()]
    starts = range(region[axis].start, region[axis].stop, rows)
    end = region[axis].stop
    return [(*region[:axis], slice(start, min(start + rows, end)), *region[axis + 1 :]) for start in starts]


def _within(inner: Region, outer: Region) -> Region:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def _find_files(name: str, hub_options: Mapping[str, Any]) -> list[str]:
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    if single := cached_file(name, _SINGLE, _raise_exceptions_for_missing_entries=False, **hub_options):
        return [single]
    if index := cached_file(name, _INDEX, _raise_exceptions_for_missing_entries=False, **hub_options):
        return list(get_checkpoint_shard_files(name, index, **hub_options)[0])
    raise NeedsWholeModel("it has no safetensors files")


def write(folder: Path, outline: Mapping[str, torch.Tensor], tensors: Iterable[torch.Tensor]) -> None:
    """Write ``tensors``, which have the keys, shapes and types of ``outline``, as shards with an index.

    The safetensors library writes a file only from tensors that are all in memory.
    """
    shards: list[dict[str, torch.Tensor]] = [{}]
    for key, tensor in outline.items():
        if shards[-1] and sum(each.nbytes for each in shards[-1].values()) + tensor.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][key] = tensor
    values = iter(tensors)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _SINGLE
        _write_shard(folder / name, shard, values)
        weight_map.update(dict.fromkeys(shard, name))
    if shards[1:]:
        index = {"metadata": {"total_size": sum(each.nbytes for each in outline.values())}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_shard(path: Path, outline: Mapping[str, torch.Tensor], values: Iterator[torch.Tensor]) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in sorted(outline.items(), key=lambda item: -item[1].itemsize):  # which keeps each one aligned
        start = end
        end = end + tensor.nbytes
        entries[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for key in outline:
            file.seek(8 + len(header) + entries[key]["data_offsets"][0])
            file.write(next(values).contiguous().view(-1).view(torch.uint8).numpy().data)
