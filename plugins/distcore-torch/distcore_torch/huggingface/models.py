"""Find the parts of a Transformers model, and run its own code with some of its modules replaced."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from torch import nn

import distcore

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: The values of ``config.layer_types`` under which tokens meet only in the attention function.
_PLAIN_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention", "moe", "sparse", "dense")


def is_a(value: object, class_name: str) -> bool:
    """Like ``isinstance``, without importing the class's library."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def outermost_transformer(model: nn.Module) -> PreTrainedModel | None:
    """The first Transformers model among a model's modules, which include the model itself."""
    found = (module for module in model.modules() if is_a(module, "PreTrainedModel"))
    return cast("PreTrainedModel | None", next(found, None))


def find_transformer(model: nn.Module) -> PreTrainedModel | None:
    """Return a Transformers model itself, the Transformers model inside a PEFT model, or else None."""
    if is_a(model, "PreTrainedModel") or is_a(model, "PeftModel"):
        return outermost_transformer(model)
    return None


def planned_styles(model: nn.Module, plan_name: str) -> dict[str, str]:
    """The style that a plan, such as ``tp_plan``, gives each module and parameter that its patterns match."""
    plan = getattr(model, plan_name, None)
    if not plan:
        return {}
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    patterns = {name: re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names}
    return {name: plan[pattern] for name, pattern in patterns.items() if pattern in plan}


class Decoder(NamedTuple):
    """The module of a language model that runs its layers in turn."""

    module: nn.Module
    layers: nn.ModuleList


def find_decoder(transformer: PreTrainedModel) -> Decoder | None:
    """The decoder, if one of its children is a list with as many layers as the config says."""
    module = transformer.get_decoder()
    count = getattr(transformer.config.get_text_config(), "num_hidden_layers", None)
    lists = [child for child in module.children() if isinstance(child, nn.ModuleList) and len(child) == count]
    return Decoder(module, lists[0]) if len(lists) == 1 else None


def mixing_outside_attention(transformer: PreTrainedModel, decoder: Decoder) -> str | None:
    """A phrase that names what, besides the attention function, depends on the other tokens of a row."""
    config = transformer.config.get_text_config()
    for name, module in decoder.layers.named_modules():
        if isinstance(module, nn.Conv1d):
            return f"has a convolution along the sequence (layer {name})"
    for layer_type in getattr(config, "layer_types", None) or ():
        if layer_type not in _PLAIN_LAYER_TYPES:
            return f"has layers of the type {layer_type}, which mix tokens outside attention"
    if getattr(config, "attn_temperature_tuning", False):
        return "scales each query by its place in the row (attn_temperature_tuning)"
    return None


def refuse(key: str, message: str, hint: str) -> NoReturn:
    raise distcore.ConfigError(distcore.Finding.error("unsupported-setting", key, message, hint))


class _StandIn(nn.Module):
    """A module with the attributes of another, but its own ``forward`` and none of the other's hooks."""

    def __init__(self, original: nn.Module, forward: Callable[..., object]) -> None:
        super().__init__()
        vars(self).update(_original=original, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_original"], name)


@contextmanager
def replaced(model: nn.Module, calls: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """Inside the block, the model calls these functions in place of the submodules of those names."""
    originals = {name: model.get_submodule(name) for name in calls}
    try:
        for name, call in calls.items():
            model.set_submodule(name, _StandIn(originals[name], call))
        yield
    finally:
        for name, original in originals.items():
            model.set_submodule(name, original)
