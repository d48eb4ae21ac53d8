"""Write weights for use without distcore, from a running job or from a save, a few tensors at a time."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import mindspore
from mindspore import nn

import distcore
from distcore_mindspore.engine import arrays, checkpoint

SUFFIXES = (".ckpt", ".safetensors")
_GROUP_ELEMENTS = 1 << 22
Weights = Mapping[str, distcore.LazyTensor]


def write_model(model: nn.Cell, export: distcore.Export) -> Path:
    tensors = checkpoint.model_tensors(model)
    return _write({name: arrays.lazy(tensors[key]) for key, name in checkpoint.export_names(model).items()}, export)


def write_from_save(save: distcore.OpenSave, export: distcore.Export) -> Path:
    with checkpoint.saved_weights(save) as weights:
        return _write(weights, export)


def _write(weights: Weights, export: distcore.Export) -> Path:
    """Write one file if the destination ends in .ckpt or .safetensors, or else model.ckpt in that folder."""
    path = export.path if export.path.suffix in SUFFIXES else export.path / "model.ckpt"
    path.parent.mkdir(parents=True, exist_ok=True)
    converted = {name: arrays.converted(tensor, export.dtype) for name, tensor in weights.items()}
    with export.create(path) as file:
        if path.suffix == ".ckpt":
            _write_checkpoint(converted, file, scratch=path.with_name(f"part-of-{path.name}"))
        else:
            for part in distcore.TensorFile(converted, {"format": "ms"}).parts():
                file.write(part)
    return path


def _write_checkpoint(weights: Weights, file: BinaryIO, scratch: Path) -> None:
    """A .ckpt file is a series of protobuf messages, so the files of several groups can be joined."""
    for names in _groups(weights):
        entries = [{"name": name, "data": arrays.read_tensor(weights[name])} for name in names]
        mindspore.save_checkpoint(entries, str(scratch))
        with open(scratch, "rb") as part:
            shutil.copyfileobj(part, file)
        scratch.unlink()


def _groups(weights: Weights) -> Iterator[list[str]]:
    names: list[str] = []
    elements = 0
    for name, tensor in weights.items():
        names.append(name)
        elements += math.prod(tensor.shape)
        if elements >= _GROUP_ELEMENTS:
            yield names
            names = []
            elements = 0
    if names:
        yield names
