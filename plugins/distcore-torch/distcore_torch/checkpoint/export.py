"""Weights for use without distcore: one safetensors file, or the folder that Transformers or PEFT loads."""

from __future__ import annotations

import os
import re
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distcore

#: What Transformers names a model's weights. Left from an earlier export, they could be loaded in place of the new.
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write(model: nn.Module, state: Mapping[str, torch.Tensor], path: Path) -> Path:
    """Write the weights, and return their file, or their folder if there are several files."""
    if path.suffix == ".safetensors":
        file = path
    elif {"PreTrainedModel", "PeftModel"} & {base.__name__ for base in type(model).__mro__}:
        return write_pretrained(model, state, path)
    else:
        file = path / "model.safetensors"
    write_safetensors(state, file)
    return file


def write_pretrained(
    model: Any, state: Mapping[str, torch.Tensor], folder: Path, save: Callable[[Path], None] | None = None
) -> Path:
    """Write with ``save`` or ``save_pretrained``, through a scratch folder so that a failure harms no older export."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        if save:
            save(Path(scratch))
        else:
            model.save_pretrained(scratch, state_dict=dict(state))
        if Path(scratch, "config.json").exists() and any(each.dtype == torch.float32 for each in state.values()):
            # from_pretrained() rounds to the config's type, which is that of the live model's first parameter.
            model.config.dtype = torch.float32
            model.config.save_pretrained(scratch)
        names = [file.relative_to(scratch) for file in sorted(Path(scratch).rglob("*")) if file.is_file()]
        for name in names:
            _flush(scratch / name)
        for name in names:
            if name.name != "README.md" or not (folder / name).exists():  # PEFT writes a blank model card
                (folder / name).parent.mkdir(exist_ok=True)
                os.replace(scratch / name, folder / name)
    if weights := [name.name for name in names if _WEIGHT_FILES.fullmatch(name.name)]:
        for file in folder.iterdir():
            if _WEIGHT_FILES.fullmatch(file.name) and file.name not in weights:
                file.unlink()
    files = [folder / name for name in names if name.suffix == ".safetensors"]
    return files[0] if len(files) == 1 else folder


def _flush(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def write_safetensors(state: Mapping[str, torch.Tensor], path: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ModuleNotFoundError as error:
        raise distcore.DistcoreError(f"{error.name} is not installed; run: pip install {error.name}") from error
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise distcore.DistcoreError(f"safetensors cannot hold {others[0]}; use torch.save(engine.full_state(), path)")
    tensors = {}
    metadata = {"format": "pt"}
    first_names: dict[object, str] = {}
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
        _flush(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
