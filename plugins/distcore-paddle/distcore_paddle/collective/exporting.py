"""Write weights for use without distcore, from a running job or from a save."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import paddle
from paddle import Tensor

import distcore
from distcore_paddle.collective import checkpoint

SUFFIXES = (".pdparams", ".safetensors")


def write(state: Mapping[str, Tensor], export: distcore.Export) -> Path:
    """Write one file if the destination ends in .pdparams or .safetensors, or else model.pdparams in that folder."""
    file = export.path if export.path.suffix in SUFFIXES else export.path / "model.pdparams"
    file.parent.mkdir(parents=True, exist_ok=True)
    converted = {name: _converted(tensor, export.dtype) for name, tensor in state.items()}
    if file.suffix == ".safetensors":
        paddle.save(converted, str(file), safetensors=True)  # type: ignore[call-arg]
    else:
        paddle.save(converted, str(file))
    return file


def write_from_save(save: distcore.OpenSave, export: distcore.Export) -> Path:
    saved = checkpoint.SavedState(save)
    names = [name for name, slots in saved.tensors.items() if slots and not name.startswith(checkpoint.OUTSIDE)]
    arrays = {name: array for name, _, array in saved.read({(name, checkpoint.WEIGHT) for name in names})}
    return write({name: paddle.to_tensor(arrays.pop(name), place=paddle.CPUPlace()) for name in names}, export)


def _converted(tensor: Tensor, dtype: str | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.astype(getattr(paddle, dtype))
