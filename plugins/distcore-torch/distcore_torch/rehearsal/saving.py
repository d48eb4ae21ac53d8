"""Let a script save fake tensors, as zeros that take up neither memory nor disk, so that it can load them again."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

import distcore
from distcore_torch.rehearsal import internals

_HEADER_LENGTH = struct.Struct("<Q")


def install() -> None:
    internals.FakeTensor.__reduce_ex__ = _pickle_as_zeros  # type: ignore[method-assign]
    torch.serialization.add_safe_globals([_zeros])
    distcore.after_import("safetensors.torch", _patch_safetensors)


def _patch_safetensors(module: ModuleType) -> None:
    """Shared weights are found by their address, which is 0 for every fake tensor."""
    vars(module).update(save_file=_save_as_sparse_file, storage_ptr=lambda tensor: id(tensor.untyped_storage()))


def _pickle_as_zeros(tensor: torch.Tensor, protocol: int) -> tuple[Any, ...]:
    return _zeros, (tuple(tensor.shape), tensor.dtype)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """As any new tensor in a rehearsal, it is fake unless it is small."""
    return torch.empty(shape, dtype=dtype, device="cpu").zero_()


def _save_as_sparse_file(
    tensors: Mapping[str, torch.Tensor], filename: str | os.PathLike[str], metadata: Mapping[str, str] | None = None
) -> None:
    """Write the safetensors format: the length of a JSON header, that header, and each tensor's bytes."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += tensor.numel() * tensor.itemsize
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(_HEADER_LENGTH.pack(len(text)) + text)
        base = file.tell()
        file.truncate(base + end)
        for name, tensor in tensors.items():
            if not isinstance(tensor, internals.FakeTensor):
                file.seek(base + header[name]["data_offsets"][0])
                file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes())


def _name_of(dtype: torch.dtype) -> str:
    import safetensors.torch

    example = safetensors.torch.save({"example": torch.zeros(1, dtype=dtype)})
    (length,) = _HEADER_LENGTH.unpack_from(example)
    name: str = json.loads(example[_HEADER_LENGTH.size :][:length])["example"]["dtype"]
    return name
