"""The loss of a causal language model, without ever holding all of its logits.

The model is asked for the logits of one position. At the moment when it calls its head, whose weights are then gathered
in every layout, the end of its forward pass is run again on a few tokens at a time. That end is the model's own code,
so whatever it does to scale or cap the logits is applied. Each chunk's gradients are computed at once, and kept in
place of its logits.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import distcore
from distcore_torch import sequences
from distcore_torch.dtensors import is_dtensor
from distcore_torch.huggingface import last_states
from distcore_torch.huggingface.models import outermost_transformer, replaced
from distcore_torch.huggingface.packing import IGNORED, separate_documents

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FEWEST_CHUNKS = 4
_EFFICIENT_TOKENS = 128


def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed loss of predicting each next token, and the number of those tokens.

    Documents that are packed into one row neither see nor predict each other.

    Args:
        model: A Transformers model with a language-modelling head, or a PEFT model around one.
        batch: A collator's output: ``input_ids``, and any of the model's other keywords. In ``labels``, -100 marks
            the tokens to leave out. Without ``labels``, every token counts that ``attention_mask`` does not hide.
    """
    transformer: Any = outermost_transformer(model)
    if transformer is None or transformer.config.is_encoder_decoder or not transformer.can_generate():
        kind = type(model if transformer is None else transformer).__name__
        raise distcore.DistcoreError(f"causal_lm_loss needs a causal language model of Transformers, but got {kind}")
    if not isinstance(batch, Mapping) or not {"input_ids", "inputs_embeds"}.intersection(batch):
        raise distcore.DistcoreError("causal_lm_loss takes one mapping with input_ids, such as a collator returns")
    batch = separate_documents(transformer, batch)
    targets = _targets(batch)
    inputs = {"use_cache": False} | {key: batch[key] for key in batch if key not in ("labels", "shift_labels")}
    if _has_plain_head(transformer):
        total, output = _ChunkedHead(transformer, targets).run(model, inputs)
    else:
        output = model(**inputs)
        total = _loss_of_whole_logits(transformer, output.logits, targets)
    count = (targets != IGNORED).sum()
    balancing_loss = getattr(output, "aux_loss", None)
    if getattr(output, "router_logits", None) and isinstance(balancing_loss, torch.Tensor):
        total = total + transformer.config.get_text_config().router_aux_loss_coef * balancing_loss * count
    return total, count


def _targets(batch: Mapping[str, Any]) -> torch.Tensor:
    """For each position, the token that follows it."""
    shifted: torch.Tensor | None = batch.get("shift_labels")
    if shifted is not None:
        return shifted
    labels = batch.get("labels")
    if labels is None:
        labels = batch["input_ids"]
        mask = batch.get("attention_mask")
        if mask is not None and mask.ndim == 2:  # padding is not predicted, and on the left it predicts nothing
            labels = labels.masked_fill((mask == 0) | (mask.roll(1, -1) == 0), IGNORED)
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED).long()


def _aligned(targets: torch.Tensor, length: int) -> torch.Tensor:
    """One target for each of a row's outputs. Prompt tuning puts positions of its own before the batch's."""
    return functional.pad(targets, (length - targets.shape[1], 0), value=IGNORED)


def _own_targets(targets: torch.Tensor, split: sequences.TokenSplit) -> torch.Tensor:
    """Those of this rank's tokens. The copies with which the last ranks fill up have none."""
    ranks = split.group.size()
    filled = functional.pad(_aligned(targets, split.length), (0, ranks * split.share - split.length), value=IGNORED)
    return filled.chunk(ranks, 1)[split.group.rank()]


def _chunk_size(tokens: int, width: int) -> int:
    """With ``width`` tokens, a chunk's logits are as large as the head's gradient, which each chunk must add to."""
    return min(max(width, _EFFICIENT_TOKENS), math.ceil(tokens / _FEWEST_CHUNKS))


def _loss_of_whole_logits(transformer: PreTrainedModel, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Only the fp32 copy of the logits is made in chunks."""
    size = _chunk_size(targets.numel(), 0)
    targets = _aligned(targets, logits.shape[1]).flatten()
    chunks = zip(logits.flatten(0, 1).split(size), targets.split(size), strict=True)
    return torch.stack([checkpoint(_summed_loss, transformer, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def _summed_loss(transformer: PreTrainedModel, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if getattr(transformer, "loss_type", None) != "ForCausalLM":
        return functional.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")
    # This computes the same cross entropy, and is compiled under `torch.compile: true`.
    loss: torch.Tensor = transformer.loss_function(
        logits=logits, labels=None, vocab_size=logits.shape[-1], shift_labels=targets, num_items_in_batch=1
    )
    return loss


def _has_plain_head(transformer: PreTrainedModel) -> bool:
    """Whether all that follows the decoder is one Linear layer, in code that has not been compiled or wrapped."""
    head = transformer.get_output_embeddings()
    others = [child for child in transformer.children() if child is not head and child is not transformer.base_model]
    return (
        type(head) is nn.Linear
        and not any(list(module.parameters()) for module in others)
        and not list(transformer.parameters(recurse=False))
        and "forward" not in vars(transformer)
        and "logits_to_keep" in inspect.signature(transformer.forward).parameters
    )


class _ChunkedHead:
    """One call of the model, during which the loss is computed from the decoder's output."""

    def __init__(self, transformer: PreTrainedModel, targets: torch.Tensor) -> None:
        self._transformer = transformer
        self._targets = targets
        self._last_states = last_states.OF_MODEL.get(transformer)
        self._decoded: tuple[nn.Module, Any] | None = None
        self._total: torch.Tensor | None = None

    def run(self, model: nn.Module, inputs: Mapping[str, object]) -> tuple[torch.Tensor, Any]:
        """Return the summed loss, and the model's output."""
        transformer = self._transformer
        with ExitStack() as hooks:
            if self._last_states:
                hooks.enter_context(self._last_states.for_loss())
            for decoder in {transformer.base_model, transformer.get_decoder()} - {transformer}:
                hooks.enter_context(decoder.register_forward_hook(self._after_decoder))
            head = transformer.get_output_embeddings()
            hooks.enter_context(head.register_forward_hook(self._after_head, prepend=True))
            hooks.enter_context(head.register_forward_hook(lambda *call: call[-1].clone()))  # FSDP2 warns of a view
            output = model(**{**inputs, "logits_to_keep": 1})
        total = self._total
        self._total = None
        self._decoded = None
        if total is None:
            raise distcore.DistcoreError(
                f"causal_lm_loss did not see {type(transformer).__name__} call its decoder and then its head; "
                "write a loss function that takes model(**batch).logits"
            )
        # FSDP2 and ZeRO-3 prepare for the backward pass in hooks on the model's output, so the pass must go through it.
        return total + output.logits[..., :0].sum(), output

    def _after_decoder(self, decoder: nn.Module, _: object, output: object) -> None:
        self._decoded = decoder, output

    def _after_head(self, head: nn.Module, *_: object) -> None:
        if self._decoded is None:
            return
        output = self._decoded[1]
        states = output[0]
        rows = states.flatten(0, 1)
        split = self._last_states.split_of(states) if self._last_states else None
        length = split.length if split else states.shape[1]
        size = _chunk_size(len(states) * length, rows.shape[1])
        targets = (_own_targets(self._targets, split) if split else _aligned(self._targets, length)).flatten()
        group = self._last_states.group if self._last_states else None
        if group is None or (split is None and len(rows) < group.size()):
            self._total = self._sum_in_chunks(head, rows, targets, size)
            return
        if split is None:  # the context ranks all have these rows, and each takes a share
            rows = rows.tensor_split(group.size())[group.rank()]
            targets = targets.tensor_split(group.size())[group.rank()]
        own_total = self._sum_in_chunks(head, rows, targets, math.ceil(size / group.size()))
        self._total = sequences.sum_over(group, own_total)

    def _sum_in_chunks(self, head: nn.Module, rows: torch.Tensor, targets: torch.Tensor, size: int) -> torch.Tensor:
        assert self._decoded is not None
        decoder, output = self._decoded
        parameters = list(head.parameters())
        trained = [parameter for parameter in parameters if parameter.requires_grad and torch.is_grad_enabled()]
        needs_gradients = bool(trained) or rows.requires_grad
        copies = [parameter.detach().requires_grad_(parameter.requires_grad) for parameter in parameters]
        sums = {copy: _zeros_in_fp32(copy) for copy in copies if trained and copy.requires_grad}
        names = {module: name for name, module in self._transformer.named_modules() if module in (decoder, head)}
        stand_ins: dict[str, Callable[..., object]] = {
            names[head]: partial(_project, copies),
            names[decoder]: partial(_decoded, type(output)),
        }
        losses = []
        row_gradients = []
        with replaced(self._transformer, stand_ins):
            for chunk, chunk_targets in zip(rows.detach().split(size), targets.split(size), strict=True):
                chunk = chunk.detach().requires_grad_(needs_gradients)
                loss = self._loss_of(chunk, chunk_targets)
                losses.append(loss.detach())
                if needs_gradients:
                    row_gradients.append(_differentiate(loss, chunk, sums))
        total = torch.stack(losses).sum()
        if needs_gradients:
            total = _WithGradients.apply(total, [torch.cat(row_gradients), *sums.values()], rows, *trained)
        return total

    def _loss_of(self, chunk: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self._transformer.forward(inputs_embeds=chunk[None], use_cache=False).logits
        return _summed_loss(self._transformer, logits.squeeze(0), targets)


def _zeros_in_fp32(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def _decoded(output_class: type, *_: object, inputs_embeds: torch.Tensor, **__: object) -> object:
    return output_class(last_hidden_state=inputs_embeds)


def _project(parameters: Sequence[torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    weight = parameters[0]
    if not is_dtensor(weight):
        return functional.linear(hidden, *parameters)
    logits: Any = functional.linear(type(weight).from_local(hidden, weight.device_mesh), *parameters)
    whole: torch.Tensor = logits.full_tensor()
    return whole


def _differentiate(loss: torch.Tensor, chunk: torch.Tensor, sums: Mapping[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Return the chunk's gradient, and add each parameter's gradient to its sum."""
    with torch.autocast(loss.device.type, enabled=False):
        of_chunk, *of_parameters = torch.autograd.grad(loss, [chunk, *sums])
    for total, gradient in zip(sums.values(), of_parameters, strict=True):
        total.add_(gradient)
    return of_chunk


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to ``inputs`` are already known."""

    @staticmethod
    def forward(
        context: Any, value: torch.Tensor, gradients: list[torch.Tensor], *inputs: torch.Tensor
    ) -> torch.Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(gradient * scale for gradient in context.saved_tensors)
