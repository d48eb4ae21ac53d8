"""What context parallelism needs to know of a Transformers model.

The decoder is given whole rows, so that its own code makes the masks and the positions, and it returns whole rows. Only
its layers run on a share of the tokens.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

import distcore
from distcore_torch import sequences
from distcore_torch.huggingface import parallel_internals
from distcore_torch.huggingface.models import Decoder, find_decoder, mixing_outside_attention, refuse
from distcore_torch.huggingface.parallel_internals import AttentionFunction
from distcore_torch.sequences import TokenSplit

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm")
#: The mark on a key-value cache that the layers were not allowed to fill.
_LEFT_EMPTY = "_is_left_empty_by_context_parallelism"


def prepare(transformer: PreTrainedModel, group: dist.ProcessGroup, tensor_ranks: int) -> Decoder:
    """Route the model's attention through ``sequences.attend`` and return its decoder, or refuse the model."""
    config = transformer.config.get_text_config()
    decoder = find_decoder(transformer)
    if decoder is None or transformer.config.is_encoder_decoder:
        _refuse(transformer, "is not a decoder with one list of layers")
    mixing = mixing_outside_attention(transformer, decoder)
    if mixing:
        _refuse(transformer, mixing)
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        _refuse(transformer, "has no attention heads to exchange for tokens")
    sequences.require_shared_heads(heads // tensor_ranks, group.size())
    parallel_internals.wrap_attention_functions(_for_split_tokens)
    return decoder


def _refuse(transformer: PreTrainedModel, problem: str) -> NoReturn:
    hint = "remove it, and save memory with torch.recompute: true and parallel.zero_stage: 3"
    refuse("parallel.context_parallel", f"{type(transformer).__name__} {problem}", hint)


def final_norm(decoder: Decoder) -> nn.Module | None:
    children = dict(decoder.module.named_children())
    return next((children[name] for name in _FINAL_NORMS if name in children), None)


def can_split(decoder: Any, arguments: Iterable[object], keywords: Mapping[str, Any]) -> bool:
    """Whether a call of the decoder can do without a cache and attention weights. ``generate`` cannot."""
    caches = [value for value in (*arguments, *keywords.values()) if _is_cache(value)]
    if any(hasattr(cache, _LEFT_EMPTY) for cache in caches):
        raise distcore.DistcoreError(
            "with parallel.context_parallel, a model fills its cache only when asked; pass use_cache=True to each call"
        )
    settings = {"output_attentions": decoder.config.output_attentions, "return_dict": True, **keywords}
    wants_cache = bool(caches) or (keywords.get("use_cache") and not torch.is_grad_enabled())
    return not (wants_cache or settings["output_attentions"] or settings["return_dict"] is False)


def _is_cache(value: object) -> bool:
    return hasattr(value, "get_seq_length")


def cut_arguments(
    layer: nn.Module,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    length: int,
    cut: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A layer's arguments with ``cut`` applied to those that have a value for each token. Masks stay whole."""

    def changed(name: str, value: Any) -> Any:
        if _is_cache(value):
            setattr(value, _LEFT_EMPTY, True)
            return None
        if type(value) is tuple:
            return tuple(changed(name, part) for part in value)
        is_per_token = isinstance(value, torch.Tensor) and value.ndim > 1 and value.shape[1] == length
        return cut(value) if is_per_token and "mask" not in name else value

    names = list(inspect.signature(type(layer).forward).parameters)[1:] if arguments[1:] else []
    names += [""] * len(arguments)
    return tuple(map(changed, names, arguments)), {name: changed(name, value) for name, value in keywords.items()}


def join_outputs(output: MutableMapping[str, Any], split: TokenSplit) -> None:
    """Give every token to what the decoder has recorded of its layers. The balancing loss needs the routers' logits."""

    def joined(states: torch.Tensor | None) -> torch.Tensor | None:
        return split.all_tokens(states) if states is not None and states.shape[1] == split.share else states

    if output.get("hidden_states"):
        output["hidden_states"] = tuple(map(joined, output["hidden_states"]))
    if output.get("router_logits"):
        by_row = [logits.reshape(-1, split.share, logits.shape[-1]) for logits in output["router_logits"]]
        whole = [split.all_tokens(logits) for logits in by_row]
        # They are copied, since FSDP2 warns of a model that returns a view.
        is_flat = output["router_logits"][0].ndim == 2
        output["router_logits"] = tuple(logits.flatten(0, 1).clone() if is_flat else logits for logits in whole)


def _for_split_tokens(function: AttentionFunction) -> AttentionFunction:
    return function if sequences.current() is None else partial(_attend, function)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend(
    function: AttentionFunction,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *arguments: Any,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    on_own_heads = partial(_attend_on_own_heads, function, module)
    return sequences.attend(on_own_heads, query, key, value, *arguments, **keywords).transpose(1, 2), None


def _attend_on_own_heads(
    function: AttentionFunction, module: Any, query: torch.Tensor, key: torch.Tensor, *arguments: Any, **keywords: Any
) -> torch.Tensor:
    split = sequences.current()
    assert isinstance(split, TokenSplit)
    own = copy.copy(module)
    vars(own)["num_key_value_groups"] = query.shape[1] // key.shape[1]
    if keywords.get("s_aux") is not None:  # attention sinks, of which each head has one
        keywords["s_aux"] = vars(own)["sinks"] = split.own_heads(keywords["s_aux"], 0)
    if keywords.get("position_ids") is not None and "flash" in module.config._attn_implementation:
        keywords["position_ids"] = split.all_tokens(keywords["position_ids"])  # it finds packed documents by them
    output: torch.Tensor = function(own, query, key, *arguments, **keywords)[0]
    return output.transpose(1, 2)
