"""Keep apart the documents that are packed into one row.

Transformers does that only when it gets positions that restart and no ``attention_mask``, and only in some models. A
packed batch is therefore rewritten into that form, or, for any other model, into one padded row for each document.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from distcore_torch.huggingface.models import Decoder, find_decoder, mixing_outside_attention, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: The label of a token that is not to be predicted.
IGNORED = -100
#: The keys with which a collator may say where documents begin, besides the positions and the mask.
_BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
#: For each model that has been tried, whether its masks follow from positions that restart.
_MASKS_BY_POSITION: weakref.WeakKeyDictionary[torch.nn.Module, bool] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Documents:
    """Where a batch's documents lie. Each tensor has the shape of ``input_ids``."""

    #: False for padding.
    is_token: torch.Tensor
    #: True for each document's first token.
    is_first: torch.Tensor
    positions: torch.Tensor


def separate_documents(transformer: PreTrainedModel, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the batch in a form in which no token sees or predicts another document. Most batches need no change."""
    documents = _find_documents(batch)
    if documents is None:
        return batch
    changed = {key: value for key, value in batch.items() if key not in _BOUNDARY_KEYS}
    if changed.get("shift_labels") is None:
        labels = batch["input_ids"] if batch.get("labels") is None else batch["labels"]
        changed["labels"] = labels.masked_fill(documents.is_first | ~documents.is_token, IGNORED)
    mask = changed.get("attention_mask")
    if mask is not None and len(mask.shape) > 2:  # the collator has said which tokens see which
        return changed

    changed.pop("attention_mask", None)
    changed["position_ids"] = documents.positions * documents.is_token
    if not _can_stay_packed(transformer, changed, documents):
        return _one_row_each(changed, documents)
    if _uses_flash_attention(transformer):  # by itself, it looks for documents only in a batch of one row
        changed |= _flash_boundaries(documents)
    return changed


def _find_documents(batch: Mapping[str, Any]) -> _Documents | None:
    """Return None unless some row has more than one document."""
    rows = batch["inputs_embeds"][..., 0] if batch.get("input_ids") is None else batch["input_ids"]
    mask = _per_token(batch.get("attention_mask"), rows)
    positions = _per_token(batch.get("position_ids"), rows)
    numberings = [_per_token(batch.get("seq_idx"), rows)]
    if mask is not None and mask.dtype != torch.bool:  # some collators number the documents in it: 1, 1, 2, 2, 0
        numberings.append(mask)
    if batch.get("cu_seq_lens_q") is not None:
        places = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
        numberings.append(torch.bucketize(places, batch["cu_seq_lens_q"].flatten(), right=True))
    numbers = [numbering for numbering in numberings if numbering is not None]
    if positions is None and not numbers:
        return None

    is_token = torch.ones_like(rows, dtype=torch.bool) if mask is None else mask != 0
    columns = torch.arange(rows.shape[1], device=rows.device)
    latest_token = torch.where(is_token, columns, -1).cummax(1).values
    previous_token = functional.pad(latest_token[:, :-1], (1, 0), value=-1)
    follows_token = is_token & (previous_token >= 0)
    previous_token = previous_token.clamp(min=0)

    is_boundary = torch.zeros_like(is_token)
    for numbering in numbers:
        is_boundary |= numbering != numbering.gather(1, previous_token)
    if positions is not None:
        steps = positions - positions.gather(1, previous_token)
        # Given a mask, Transformers lets positions skip ahead within a document.
        is_boundary |= steps != 1 if mask is None else steps < 1
    if not (is_boundary & follows_token).any():
        return None

    is_first = is_token & (is_boundary | ~follows_token)
    if positions is None:
        counts = is_token.cumsum(1)
        positions = counts - (counts * is_first).cummax(1).values
    return _Documents(is_token, is_first, positions)


def _per_token(value: object, rows: torch.Tensor) -> torch.Tensor | None:
    """``value``, if it has a number for each token. One row of positions may stand for all."""
    if isinstance(value, torch.Tensor) and value.ndim == 2 and value.shape[1] == rows.shape[1]:
        return value.expand(rows.shape)
    return None


def _can_stay_packed(transformer: PreTrainedModel, batch: Mapping[str, Any], documents: _Documents) -> bool:
    """Whether the model finds exactly these documents from ``position_ids``, with each padding token by itself."""
    decoder = find_decoder(transformer)
    if decoder is None or mixing_outside_attention(transformer, decoder):
        return False
    balances_experts = batch.get("output_router_logits", getattr(transformer.config, "output_router_logits", False))
    if balances_experts and not documents.is_token.all():  # only a mask keeps padding out of that loss
        return False
    found = batch["position_ids"].diff() != 1
    if not torch.equal(found, (documents.is_first | ~documents.is_token)[:, 1:]):
        return False
    if _uses_flash_attention(transformer):
        return bool(transformer.is_backend_compatible())
    if transformer not in _MASKS_BY_POSITION:
        _MASKS_BY_POSITION[transformer] = _masks_by_position(transformer, decoder, found.device)
    return _MASKS_BY_POSITION[transformer]


def _uses_flash_attention(transformer: PreTrainedModel) -> bool:
    return "flash" in (transformer.config.get_text_config()._attn_implementation or "")


def _flash_boundaries(documents: _Documents) -> dict[str, object]:
    starts = (documents.is_first | ~documents.is_token).flatten().nonzero()[:, 0]
    edges = functional.pad(starts, (0, 1), value=documents.is_token.numel()).int()
    longest = int(edges.diff().max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}


def _one_row_each(batch: Mapping[str, Any], documents: _Documents) -> dict[str, Any]:
    """Give each document a row, padded on the right, which is right for any causal model."""
    is_token = documents.is_token
    lengths = documents.is_first[is_token].cumsum(0).bincount()[1:].tolist()
    unpacked = {**batch, "attention_mask": is_token.long()}
    for key, value in unpacked.items():
        if isinstance(value, torch.Tensor) and value.shape[:2] == is_token.shape:
            padding = IGNORED if key in ("labels", "shift_labels") else 0
            unpacked[key] = pad_sequence(list(value[is_token].split(lengths)), batch_first=True, padding_value=padding)
    return unpacked


class _ReachedLayer(Exception):
    """Ends a trial of the decoder. Its argument is what the first layer was called with."""


def _masks_by_position(transformer: PreTrainedModel, decoder: Decoder, device: torch.device) -> bool:
    """Try the decoder's own code on two documents of two tokens. No module runs, so no weight is gathered."""
    states = torch.zeros(1, 4, transformer.config.get_text_config().hidden_size, device=device)
    positions = torch.tensor([[0, 1, 0, 1]], device=device)

    def stop(*arguments: object, **keywords: object) -> NoReturn:
        raise _ReachedLayer([*arguments, *keywords.values()])

    stand_ins: dict[str, Any] = {}
    for name, child in decoder.module.named_children():
        if child is decoder.layers:
            stand_ins[f"{name}.0"] = stop
        else:
            stand_ins[name] = lambda *_, **__: states
    # Without its decorators, one of which would put hooks on the model once and for all, and miss the replaced layer.
    forward = inspect.unwrap(type(decoder.module).forward)
    try:
        with replaced(decoder.module, stand_ins):
            forward(decoder.module, inputs_embeds=states, position_ids=positions, use_cache=False)
    except _ReachedLayer as call:
        return any(_hides_first_document(argument, device) for argument in call.args[0])
    except Exception:  # its code needs more than the stand-ins give, and a row for each document is always right
        return False
    return False


def _hides_first_document(mask: Any, device: torch.device) -> bool:
    """Whether ``mask`` is an attention mask under which the third token does not see the second."""
    if hasattr(mask, "mask_mod"):  # flex attention's
        row, head, query, key = torch.tensor([0, 0, 2, 1], device=device)
        return not mask.mask_mod(row, head, query, key)
    if not isinstance(mask, torch.Tensor) or mask.shape != (1, 1, 4, 4):
        return False
    return bool(mask[0, 0, 2, 1] != mask[0, 0, 2, 2])
