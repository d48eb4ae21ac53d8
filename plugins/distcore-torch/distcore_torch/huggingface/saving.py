"""Export a split Transformers or PEFT model without bringing all of it to one rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distcore_torch.checkpoint import export
from distcore_torch.checkpoint.collecting import Fetch
from distcore_torch.huggingface import files, internals
from distcore_torch.huggingface.internals import NeedsWholeModel, Piece
from distcore_torch.huggingface.models import find_transformer, is_a

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def write(model: nn.Module, state: Mapping[str, torch.Tensor], fetch: Fetch, folder: Path) -> Path:
    """Write the model's own format. Of ``state``, only the shapes, types and ties are used."""
    # FSDP2 swaps a module's class for a subclass. Transformers takes that for custom code, and renames no key for it.
    sharded = {module: type(module) for module in model.modules() if is_a(module, "FSDPModule")}
    try:
        for module, cls in sharded.items():
            module.__class__ = cls.__bases__[-1]
        return _write(model, state, fetch, folder)
    finally:
        for module, cls in sharded.items():
            module.__class__ = cls


def _write(model: nn.Module, state: Mapping[str, torch.Tensor], fetch: Fetch, folder: Path) -> Path:
    outline = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}
    transformer = find_transformer(model)
    assert transformer is not None
    if is_a(model, "PeftModel"):
        adapter = {name: fetch(name) for name in _adapter_names(model, state, outline)}
        return export.write_pretrained(model, outline | adapter, folder)
    try:
        pieces, shapes = _arrange(transformer, state, outline)
    except NeedsWholeModel:
        first_names = {tensor: name for name, tensor in reversed(list(state.items()))}
        fetched = {tensor: fetch(name) for tensor, name in first_names.items()}
        return export.write_pretrained(model, {name: fetched[tensor] for name, tensor in state.items()}, folder)

    def tensors() -> Iterator[torch.Tensor]:
        for name in pieces:
            whole = fetch(name)
            yield from [whole[piece.region] for piece in pieces[name]]
            del whole  # before the next one is fetched

    def save(scratch: Path) -> None:
        transformer.save_pretrained(scratch, state_dict={})  # its configs, and any code of its own
        stored = {piece.key: outline[name].new_empty(shapes[piece.key]) for name in pieces for piece in pieces[name]}
        files.write(scratch, stored, tensors())

    return export.write_pretrained(model, outline, folder, save)


def _arrange(
    model: PreTrainedModel, state: Mapping[str, torch.Tensor], outline: Mapping[str, torch.Tensor]
) -> tuple[dict[str, list[Piece]], dict[str, torch.Size]]:
    """The pieces of each tensor under the keys of the architecture's original checkpoints, and each key's shape."""
    internals.require_version()
    if getattr(model, "hf_quantizer", None) or getattr(model, "peft_config", None):
        raise NeedsWholeModel("it is quantised, or has adapters that Transformers itself added")
    if any(each.dtype not in files.DTYPE_NAMES for each in outline.values()):
        raise NeedsWholeModel("it has a tensor of an unusual type")
    ties = getattr(model, "all_tied_weights_keys", {})
    untied = {name: each for name, each in outline.items() if state.get(ties.get(name, "")) is not state[name]}
    shapes = internals.checkpoint_shapes(model, untied)
    pieces = internals.find_pieces(model, untied, shapes)
    if sum(map(len, pieces.values())) != len(shapes):
        raise NeedsWholeModel("its checkpoint's keys do not lead back to its tensors")
    return pieces, shapes


def _adapter_names(model: Any, state: Mapping[str, torch.Tensor], outline: dict[str, torch.Tensor]) -> list[str]:
    """What PEFT will save. Besides the adapters, that may be embeddings that were resized."""
    from peft import get_peft_model_state_dict

    adapters = set(model.peft_config)
    saved = {id(each) for name in adapters for each in get_peft_model_state_dict(model, dict(outline), name).values()}
    return [name for name in state if id(outline[name]) in saved or adapters.intersection(name.split("."))]
