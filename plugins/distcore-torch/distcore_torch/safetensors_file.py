"""Write a safetensors file tensor by tensor. The library writes one only from tensors that are all in memory."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import distcore

#: What the format calls each type.
DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
}


def write(
    path: Path, outline: Mapping[str, torch.Tensor], values: Iterator[torch.Tensor], metadata: Mapping[str, str]
) -> None:
    """Take from ``values`` one tensor for each key of ``outline``, which gives their shapes and types."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, tensor in sorted(outline.items(), key=lambda item: -item[1].itemsize):  # which keeps each one aligned
        if tensor.dtype not in DTYPE_NAMES:
            raise distcore.DistcoreError(
                f"safetensors cannot hold {key}, of the type {tensor.dtype}; use torch.save(engine.full_state(), path)"
            )
        start = end
        end += tensor.nbytes
        entries[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with distcore.Export.create(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for key in outline:
            flat = next(values).contiguous().view(-1)
            file.seek(8 + len(header) + entries[key]["data_offsets"][0])
            file.write(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
            del flat  # before the next one is fetched
