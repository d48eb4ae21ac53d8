"""Turn a Transformers model's own ``tp_plan`` into a plan for torch's tensor parallelism."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from distcore_torch.huggingface.models import planned_styles, refuse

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
#: Older plans split each expert's matrices. They stay whole here, as they do in newer plans.
_EXPERTS = "moe_tp_experts"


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
    unsplit = [module for module in model.modules() if module not in layers]
    whole = {parameter for module in unsplit for parameter in module.parameters(recurse=False)}
    return {
        name: layers[module]
        for name, module in model.named_modules()
        if module in layers and whole.isdisjoint(module.parameters())
    }


def _refuse(transformer: PreTrainedModel, problem: str) -> NoReturn:
    message = f"the tp_plan of {type(transformer).__name__} {problem}"
    refuse("parallel.model_parallel", message, "pass tensor_plan=, or shard the model with parallel.zero_stage: 3")


def _styles_by_module(transformer: PreTrainedModel) -> dict[str, str]:
    planned = planned_styles(transformer, "tp_plan")
    experts = {name for name, style in planned.items() if style == _EXPERTS}
    styles = {name: style for name, style in planned.items() if not {name, name.rpartition(".")[0]} & experts}
    modules = dict(transformer.named_modules())
    for name, style in styles.items():
        if name not in modules or style not in (*_STYLES, _SUMMED):
            _refuse(transformer, f"gives {name} the style {style!r}, which distcore cannot apply to it")
    if not {"rowwise", "rowwise_split_input"}.intersection(styles.values()):
        _refuse(transformer, "does not say how to split its layers")
    for name, module in modules.items():
        # Transformers 5.17 plans to split the input embedding only where it is tied to the head.
        if name.endswith("embed_tokens") and module is transformer.get_input_embeddings():
            styles.setdefault(name, "embedding_rowwise")
    return styles


def _check_heads(transformer: PreTrainedModel, styles: Mapping[str, str], ranks: int) -> None:
    config = transformer.config.get_text_config()
    if any(style == "colwise" and re.search("attn|attention", name) for name, style in styles.items()):
        for key in ("num_attention_heads", "num_key_value_heads"):
            heads = getattr(config, key, None)
            if isinstance(heads, int) and heads % ranks:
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
    splits_inputs = _STYLES[style][1] == 1
    adapters = module.lora_A if splits_inputs else module.lora_B
    return [module.base_layer, *adapters.values()]
