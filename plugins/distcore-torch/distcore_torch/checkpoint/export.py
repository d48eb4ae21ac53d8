"""Weights for use without distcore: one safetensors file, or the folder that Transformers or PEFT loads."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distcore
from distcore_torch import safetensors_file
from distcore_torch.checkpoint.internals import TensorUnpickler
from distcore_torch.checkpoint.saved import SavedFiles
from distcore_torch.huggingface import publishing, recipe, saving
from distcore_torch.huggingface.models import find_transformer, is_a
from distcore_torch.huggingface.saving import Fetch


def write(model: nn.Module | None, outline: Mapping[str, Any], fetch: Fetch, export: distcore.Export) -> Path:
    """Write the weights tensor by tensor, and return their file, or their folder if there are several files.

    ``outline`` is the model's state with each tensor on the meta device, and tied ones as one object.
    """
    dtype = getattr(torch, export.dtype) if export.dtype else None
    converted = {id(value): _in_type(value, dtype) for value in outline.values()}
    outline = {name: converted[id(value)] for name, value in outline.items()}

    def fetch_in_type(name: str) -> torch.Tensor:
        return fetch(name).to(outline[name].dtype)

    if export.path.suffix == ".safetensors":
        return _write_one_file(export.path, outline, fetch_in_type)
    export.path.mkdir()
    if model is None or find_transformer(model) is None:
        return _write_one_file(export.path / "model.safetensors", outline, fetch_in_type)
    saving.write(model, outline, fetch_in_type, export.path, dtype)
    return publishing.publish(export)


def _in_type(value: Any, dtype: torch.dtype | None) -> Any:
    # One-byte floats are quantised values, which mean nothing without their scales.
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
    return value.to(dtype) if dtype and is_float else value


def _write_one_file(file: Path, outline: Mapping[str, Any], fetch: Fetch) -> Path:
    others = [name for name, value in outline.items() if not isinstance(value, torch.Tensor)]
    if others:
        raise distcore.DistcoreError(f"safetensors cannot hold {others[0]}; use torch.save(engine.full_state(), path)")
    first_names = {id(tensor): name for name, tensor in reversed(list(outline.items()))}
    # Tied weights are stored once, as safetensors' load_model() expects.
    ties = {name: first_names[id(tensor)] for name, tensor in outline.items() if first_names[id(tensor)] != name}
    stored = {name: tensor for name, tensor in outline.items() if name not in ties}
    safetensors_file.write(file, stored, map(fetch, stored), ties)
    return file


def base_folders(models: Iterable[nn.Module]) -> list[str]:
    """The local folders that the Transformers models among these, or inside them, were read from."""
    modules = [module for model in models for module in model.modules() if is_a(module, "PreTrainedModel")]
    names = {str(getattr(module.config, "name_or_path", "")) for module in modules}
    return sorted(os.path.realpath(name) for name in names if os.path.isdir(name))


def refuse_to_replace(bases: Iterable[str], export: distcore.Export) -> None:
    """A job's checkpoints may refer to the files of its pretrained model, and its adapter means nothing without."""
    place = export.destination
    is_weights_file = publishing.is_weights(place.name) and place.is_file()
    folder = place.parent if is_weights_file else place
    if folder.identity() in bases and any(map(publishing.is_weights, folder.entries())):
        raise distcore.DistcoreError(
            f"{folder} holds the pretrained model that this job started from; export to another folder"
        )


def export_save(save: distcore.OpenSave, export: distcore.Export) -> Path:
    """Export a save's weights as its Engine would have, with no more than one tensor in memory."""
    save.unpickler = TensorUnpickler
    files = SavedFiles(save, [])
    stored = {name: files.outline(key) for name, key in files.model_keys.items()}
    for name, tensor in files.values["frozen"]["tensors"].items():  # an adapter's export will not need their files
        stored[name] = torch.empty(tensor["shape"], dtype=tensor["dtypes"][-1], device="meta")
    sources = {name: first if first in stored else name for name, first in files.values["names"].items()}
    sources = {name: source for name, source in sources.items() if source in stored} or {name: name for name in stored}

    def fetch(name: str) -> torch.Tensor:
        tensor = torch.empty_like(stored[sources[name]], device="cpu")
        files.read_weights({sources[name]: tensor}, {})
        return tensor

    described = files.values["recipe"]
    bases = [source["name"] for source in files.values["frozen"].get("sources", ())]
    refuse_to_replace([*bases, *([described["base"]] if described else [])], export)
    outline = {name: stored[source] for name, source in sources.items()}
    if described is None or export.path.suffix == ".safetensors":
        return write(None, outline, fetch, export)
    model = recipe.rebuild(described)
    written = write(model, outline, fetch, export)
    if model is None:
        recipe.write_configs(described, export.path)
    return written
