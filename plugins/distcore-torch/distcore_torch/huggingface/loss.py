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
from distcore_torch.dtensors import is_dtensor
from distcore_torch.huggingface.models import is_a, replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_IGNORED = -100
_FEWEST_CHUNKS = 4
_EFFICIENT_TOKENS = 128


def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed loss of predicting each next token, and the number of those tokens.

    Args:
        model: A Transformers model with a language-modelling head, or a PEFT model around one.
        batch: A collator's output: ``input_ids``, and any of the model's other keywords. In ``labels``, -100 marks
            the tokens to leave out. Without ``labels``, every token counts that ``attention_mask`` does not hide.
    """
    transformer: Any = next((each for each in model.modules() if is_a(each, "PreTrainedModel")), None)
    if transformer is None or transformer.config.is_encoder_decoder or not transformer.can_generate():
        kind = type(model if transformer is None else transformer).__name__
        raise distcore.DistcoreError(f"causal_lm_loss needs a causal language model of Transformers, but got {kind}")
    targets = _targets(batch)
    inputs = {"use_cache": False} | {key: batch[key] for key in batch if key not in ("labels", "shift_labels")}
    if _has_plain_head(transformer):
        total, output = _ChunkedHead(transformer, targets).run(model, inputs)
    else:
        output = model(**inputs)
        logits = output.logits.flatten(0, 1)
        size = _chunk_size(targets.numel(), 0)
        chunks = zip(logits.split(size), _aligned(targets, output.logits).split(size), strict=True)
        total = torch.stack(
            [checkpoint(_summed_loss, transformer, *each, use_reentrant=False) for each in chunks]
        ).sum()
    count = (targets != _IGNORED).sum()
    if getattr(output, "router_logits", None) and torch.is_tensor(balance := getattr(output, "aux_loss", None)):
        total = total + transformer.config.get_text_config().router_aux_loss_coef * balance * count
    return total, count


def _targets(batch: Mapping[str, Any]) -> torch.Tensor:
    """For each position, the token that follows it."""
    if not isinstance(batch, Mapping) or not {"input_ids", "labels", "shift_labels"}.intersection(batch):
        raise distcore.DistcoreError("causal_lm_loss takes one mapping with input_ids, such as a collator returns")
    shifted: torch.Tensor | None = batch.get("shift_labels")
    if shifted is not None:
        return shifted
    if (labels := batch.get("labels")) is None:
        labels = batch["input_ids"]
        mask = batch.get("attention_mask")
        if mask is not None:  # padding is not predicted, and on the left it predicts nothing
            labels = labels.masked_fill((mask == 0) | (mask.roll(1, -1) == 0), _IGNORED)
    return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED).long()


def _aligned(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """One target for each of the model's outputs. Prompt tuning puts positions of its own before the batch's."""
    return functional.pad(targets, (outputs.shape[1] - targets.shape[1], 0), value=_IGNORED).flatten()


def _chunk_size(tokens: int, width: int) -> int:
    """With ``width`` tokens, a chunk's logits are as large as the head's gradient, which each chunk must add to."""
    return min(max(width, _EFFICIENT_TOKENS), math.ceil(tokens / _FEWEST_CHUNKS))


def _summed_loss(transformer: PreTrainedModel, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if getattr(transformer, "loss_type", None) != "ForCausalLM":
        return functional.cross_entropy(logits.float(), targets, ignore_index=_IGNORED, reduction="sum")
    # This computes the same cross entropy, and is compiled under `torch.compile: true`.
    loss: torch.Tensor = transformer.loss_function(
        logits=logits, labels=None, vocab_size=logits.shape[-1], shift_labels=targets, num_items_in_batch=1
    )
    return loss


def _has_plain_head(transformer: PreTrainedModel) -> bool:
    """Whether all that follows the decoder is one Linear layer, in code that has not been compiled or wrapped."""
    head = transformer.get_output_embeddings()
    others = [each for each in transformer.children() if each is not head and each is not transformer.base_model]
    return (
        type(head) is nn.Linear
        and not any(True for each in others for _ in each.parameters())
        and not list(transformer.parameters(recurse=False))
        and "forward" not in vars(transformer)
        and "logits_to_keep" in inspect.signature(transformer.forward).parameters
    )


class _ChunkedHead:
    """One call of the model, during which the loss is computed from the decoder's output."""

    def __init__(self, transformer: PreTrainedModel, targets: torch.Tensor) -> None:
        self._transformer = transformer
        self._targets = targets
        self._decoded: tuple[nn.Module, Any] | None = None
        self._total: torch.Tensor | None = None

    def run(self, model: nn.Module, inputs: Mapping[str, object]) -> tuple[torch.Tensor, Any]:
        transformer = self._transformer
        with ExitStack() as hooks:
            for decoder in {transformer.base_model, transformer.get_decoder()} - {transformer}:
                hooks.enter_context(decoder.register_forward_hook(self._after_decoder))
            head = transformer.get_output_embeddings()
            hooks.enter_context(head.register_forward_hook(self._after_head, prepend=True))
            hooks.enter_context(head.register_forward_hook(lambda *call: call[-1].clone()))  # FSDP2 warns of a view
            output = model(**{**inputs, "logits_to_keep": 1})
        (total, self._total) = (self._total, None)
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
        decoder, output = self._decoded
        states = output[0]
        parameters = list(head.parameters())
        wanted = [each.requires_grad and torch.is_grad_enabled() for each in (states, *parameters)]
        copies = [each.detach().requires_grad_(wants) for each, wants in zip(parameters, wanted[1:], strict=True)]
        sums = {each: torch.zeros_like(each, dtype=_at_least_fp32(each)) for each in copies if each.requires_grad}
        names = {module: name for name, module in self._transformer.named_modules() if module in (decoder, head)}
        stand_ins: dict[str, Callable[..., object]] = {names[head]: partial(_project, copies)}
        stand_ins[names[decoder]] = partial(_decoded, type(output))
        rows = states.detach().flatten(0, 1)
        losses = []
        of_rows = []
        size = _chunk_size(*rows.shape)
        with replaced(self._transformer, stand_ins):
            for chunk, targets in zip(rows.split(size), _aligned(self._targets, states).split(size), strict=True):
                chunk = chunk.detach().requires_grad_(any(wanted))
                loss = self._loss_of(chunk, targets)
                losses.append(loss.detach())
                of_rows += [_differentiate(loss, chunk, sums)] if any(wanted) else []
        self._total = torch.stack(losses).sum()
        if any(wanted):
            gradients = [torch.cat(of_rows).view(states.shape), *sums.values()]
            inputs = [states, *(each for each, wants in zip(parameters, wanted[1:], strict=True) if wants)]
            self._total = _WithGradients.apply(self._total, gradients, *inputs)

    def _loss_of(self, chunk: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self._transformer.forward(inputs_embeds=chunk[None], use_cache=False).logits
        return _summed_loss(self._transformer, logits.squeeze(0), targets)


def _at_least_fp32(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _decoded(output_class: type, *_: object, inputs_embeds: torch.Tensor, **__: object) -> object:
    return output_class(last_hidden_state=inputs_embeds)


def _project(parameters: Sequence[torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    if not is_dtensor(weight := parameters[0]):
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
