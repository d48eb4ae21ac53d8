"""Export a split Transformers or PEFT model without bringing all of it to one rank."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distcore_torch import safetensors_file
from distcore_torch.huggingface import internals
from distcore_torch.huggingface.internals import NeedsWholeModel, Piece
from distcore_torch.huggingface.models import find_transformer, is_a
from distcore_torch.huggingface.publishing import INDEX, SINGLE

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: Takes a name in the model's state, and returns the whole tensor on the CPU. It may be the model's own memory.
Fetch = Callable[[str], torch.Tensor]


def write(model: nn.Module, outline: Mapping[str, Any], fetch: Fetch, folder: Path, dtype: torch.dtype | None) -> None:
    """Write the model's own format. ``outline`` is its state on the meta device, with tied tensors as one object."""
    transformer = find_transformer(model)
    assert transformer is not None
    live_dtype = transformer.config.dtype
    try:
        with _unsharded_classes(model):
            _write(model, transformer, outline, fetch, folder)
        # from_pretrained() rounds to the config's type, which is that of the live model's first parameter.
        dtypes = {value.dtype for value in outline.values() if torch.is_tensor(value) and value.is_floating_point()}
        wanted = dtype or max(dtypes, key=lambda found: (found.itemsize, str(found)), default=torch.float32)
        written = str(transformer.config.dtype).removeprefix("torch.")
        if (folder / "config.json").exists() and f"torch.{written}" != str(wanted):
            transformer.config.dtype = wanted
            transformer.config.save_pretrained(folder)
    finally:
        transformer.config.dtype = live_dtype


@contextmanager
def _unsharded_classes(model: nn.Module) -> Iterator[None]:
    """FSDP2 swaps a module's class for a subclass. Transformers takes that for custom code, and renames no key."""
    sharded = {module: type(module) for module in model.modules() if is_a(module, "FSDPModule")}
    try:
        for module, cls in sharded.items():
            module.__class__ = cls.__bases__[-1]
        yield
    finally:
        for module, cls in sharded.items():
            module.__class__ = cls


def _write(model: Any, transformer: PreTrainedModel, outline: Mapping[str, Any], fetch: Fetch, folder: Path) -> None:
    if is_a(model, "PeftModel"):
        untied = {name: torch.empty_like(value) for name, value in outline.items() if torch.is_tensor(value)}
        adapter = {name: fetch(name).clone() for name in _adapter_names(model, untied)}
        model.save_pretrained(str(folder), state_dict=untied | adapter)
        return
    try:
        pieces, shapes = _arrange(transformer, outline)
    except NeedsWholeModel:
        first_names = {id(value): name for name, value in reversed(list(outline.items())) if torch.is_tensor(value)}
        fetched = {key: fetch(name) for key, name in first_names.items()}
        model.save_pretrained(
            folder, state_dict={name: fetched.get(id(value), value) for name, value in outline.items()}
        )
        return

    def tensors() -> Iterator[torch.Tensor]:
        for name in pieces:
            whole = fetch(name)
            yield from [whole[piece.region] for piece in pieces[name]]
            del whole  # before the next one is fetched

    transformer.save_pretrained(folder, state_dict={})  # its configs, and any code of its own
    for name in (SINGLE, INDEX):
        (folder / name).unlink(missing_ok=True)
    stored = {piece.key: outline[name].new_empty(shapes[piece.key]) for name in pieces for piece in pieces[name]}
    _write_shards(folder, stored, tensors())


def _write_shards(folder: Path, outline: Mapping[str, torch.Tensor], tensors: Iterable[torch.Tensor]) -> None:
    """Write ``tensors``, which have the keys, shapes and types of ``outline``, as shards with an index."""
    from distcore_torch.huggingface import files

    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for key, tensor in outline.items():
        if size and size + tensor.nbytes > files.SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += tensor.nbytes
    values = iter(tensors)
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        safetensors_file.write(folder / name, shard, values, {})
        weight_map.update(dict.fromkeys(shard, name))
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in outline.values())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _arrange(
    model: PreTrainedModel, outline: Mapping[str, Any]
) -> tuple[dict[str, list[Piece]], dict[str, torch.Size]]:
    """The pieces of each tensor under the keys of the architecture's original checkpoints, and each key's shape."""
    internals.require_version()
    if getattr(model, "hf_quantizer", None) or getattr(model, "peft_config", None):
        raise NeedsWholeModel("it is quantised, or has adapters that Transformers itself added")
    if any(getattr(value, "dtype", None) not in safetensors_file.DTYPE_NAMES for value in outline.values()):
        raise NeedsWholeModel("it has a value of an unusual type")
    ties = getattr(model, "all_tied_weights_keys", {})
    untied = {name: tensor for name, tensor in outline.items() if outline.get(ties.get(name, "")) is not tensor}
    shapes = internals.checkpoint_shapes(model, untied)
    pieces = internals.find_pieces(model, untied, shapes)
    if sum(map(len, pieces.values())) != len(shapes):
        raise NeedsWholeModel("its checkpoint's keys do not lead back to its tensors")
    return pieces, shapes


def _adapter_names(model: Any, outline: Mapping[str, torch.Tensor]) -> list[str]:
    """What PEFT will save. Besides the adapters, that may be embeddings that were resized."""
    from peft import get_peft_model_state_dict

    adapters = set(model.peft_config)
    states = [get_peft_model_state_dict(model, dict(outline), adapter) for adapter in adapters]
    saved = {id(tensor) for state in states for tensor in state.values()}
    return [name for name, tensor in outline.items() if id(tensor) in saved or adapters.intersection(name.split("."))]
