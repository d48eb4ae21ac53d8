"""Turn a Transformers model's own ``tp_plan`` into a plan for torch's tensor parallelism."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from distcore_torch.huggingface.models import refuse

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: For each of Transformers' styles: torch's, and the dimension of the weight that it splits.
_STYLES: dict[str, tuple[ParallelStyle, int]] = {
    "colwise": (ColwiseParallel(), 0),
    "rowwise": (RowwiseParallel(), 1),
    "colwise_gather_output": (ColwiseParallel(output_layouts=Replicate()), 0),
    "rowwise_split_input": (RowwiseParallel(input_layouts=Replicate()), 1),
    "embedding_rowwise": (RowwiseParallel(input_layouts=Replicate()), 0),
}
#: These take and return whole tensors, so a layer that cannot be split that way can stay whole.
_OPTIONAL = ("colwise_gather_output", "embedding_rowwise")
#: The Engine finds such parameters by their gradients, and sums those.
_SUMMED = "replicated_with_grad_allreduce"


def derive(model: nn.Module, transformer: PreTrainedModel, ranks: int) -> dict[str, ParallelStyle]:
    """Return a style for each layer to split, under its name in ``model``, which is or wraps ``transformer``."""
    styles = _styles_by_module(transformer)
    _check_heads(transformer, styles, ranks)
    _check_neighbours(transformer, styles)
    layers: dict[nn.Module, ParallelStyle] = {}
    for name, style in styles.items():
        if style == _SUMMED:
            continue
        own = _layers_of(transformer.get_submodule(name), style)
        sizes = [layer.get_parameter("weight").shape[_STYLES[style][1]] for layer in own]
        if own and not sizes[0] % ranks:
            layers.update(dict.fromkeys(own, _STYLES[style][0]))
        elif own and style not in _OPTIONAL:
            message = f"{ranks} ranks cannot share the {sizes[0]} features of {name} evenly"
            refuse("parallel.model_parallel", message, f"use a divisor of {sizes[0]}")
        elif style not in _OPTIONAL:
            _refuse(transformer, f"splits {name}, which is neither a plain Linear layer nor one with plain LoRA")
    # A tied embedding and head are split together or not at all.
    whole = {each for module in model.modules() if module not in layers for each in module.parameters(recurse=False)}
    return {
        name: layers[module]
        for name, module in model.named_modules()
        if module in layers and whole.isdisjoint(module.parameters())
    }


def _refuse(transformer: PreTrainedModel, problem: str) -> NoReturn:
    message = f"the tp_plan of {type(transformer).__name__} {problem}"
    refuse("parallel.model_parallel", message, "pass tensor_plan=, or shard the model with parallel.zero_stage: 3")


def _styles_by_module(transformer: PreTrainedModel) -> dict[str, str]:
    plan = getattr(transformer, "tp_plan", None) or {}
    styles = {}
    for name, part in (*transformer.named_modules(), *transformer.named_parameters()):
        if style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)):
            if not isinstance(part, nn.Module) or style not in (*_STYLES, _SUMMED):
                _refuse(transformer, f"gives {name} the style {style!r}, which distcore cannot apply to it")
            styles[name] = style
    if not {"rowwise", "rowwise_split_input"}.intersection(styles.values()):
        _refuse(transformer, "does not say how to split its layers")
    return styles


def _check_heads(transformer: PreTrainedModel, styles: Mapping[str, str], ranks: int) -> None:
    config = transformer.config.get_text_config()
    if any(style == "colwise" and re.search("attn|attention", name) for name, style in styles.items()):
        for key in ("num_attention_heads", "num_key_value_heads"):
            if isinstance(heads := getattr(config, key, None), int) and heads % ranks:
                message = (
                    f"{ranks} ranks cannot share the heads of {type(transformer).__name__}, whose {key} is {heads}"
                )
                refuse("parallel.model_parallel", message, f"use a divisor of {heads}")


def _check_neighbours(transformer: PreTrainedModel, styles: Mapping[str, str]) -> None:
    """A parameter beside a colwise layer may act on only this rank's features, so the plan must mention it."""
    for parent in dict.fromkeys(name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"):
        planned = tuple(f"{name}." for name in styles if name.startswith(parent))
        for name, _ in transformer.get_submodule(parent).named_parameters(parent):
            if not name.startswith(planned):
                _refuse(transformer, f"splits the layers beside {name}, but does not cover it")


def _layers_of(module: Any, style: str) -> list[nn.Module]:
    """Return the plain layers that take ``style``, or none if the module has a computation of its own."""
    if type(module) is (nn.Embedding if style == "embedding_rowwise" else nn.Linear):
        return [module]
    is_lora = type(getattr(module, "base_layer", None)) is nn.Linear and hasattr(module, "lora_A")
    if not is_lora or getattr(module, "lora_variant", None):
        return []
    # LoRA's matrix on the split side is split like the base layer. The other one stays whole.
    return [module.base_layer, *(module.lora_A if _STYLES[style][1] else module.lora_B).values()]
