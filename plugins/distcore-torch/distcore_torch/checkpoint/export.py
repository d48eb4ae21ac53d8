"""Weights as one safetensors file."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import distcore


def write_safetensors(state: Mapping[str, Any], path: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ModuleNotFoundError as error:
        raise distcore.DistcoreError(f"{error.name} is not installed; run: pip install {error.name}") from error
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise distcore.DistcoreError(f"safetensors cannot hold {others[0]}; use torch.save(engine.full_state(), path)")
    tensors, metadata = {}, {"format": "pt"}
    first_names: dict[Any, str] = {}
    for name, tensor in state.items():
        view = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else name
        if first_names.setdefault(view, name) != name:  # tied weights are stored once, as load_model() expects
            metadata[name] = first_names[view]
        elif tensor.nbytes == tensor.untyped_storage().nbytes():
            tensors[name] = tensor.contiguous()
        else:
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        save_file(tensors, partial, metadata)
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
