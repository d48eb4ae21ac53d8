"""Make Transformers' ``from_pretrained`` build its model from the config alone, so that no weights are fetched."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch


def skip_weights(modeling_utils: ModuleType) -> None:
    modeling_utils.PreTrainedModel.from_pretrained = classmethod(_from_config)


def _from_config(cls: Any, /, name: str, *arguments: object, config: Any = None, **keywords: Any) -> torch.nn.Module:
    if keywords.get("quantization_config") is not None or getattr(config, "quantization_config", None):
        from distcore_torch.rehearsal.unknown import refuse

        refuse("a quantised model is built from its weights' values")
    dtype = keywords.pop("dtype", None) or keywords.pop("torch_dtype", None) or "auto"
    attention = keywords.pop("attn_implementation", None)
    if config is None or isinstance(config, str):
        config, _ = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **keywords)
    dtype = (config.dtype or torch.float32) if dtype == "auto" else dtype
    # The flash-attn package allocates like torch's fused attention, and needs a GPU even to be chosen.
    if attention and "flash" in attention:
        attention = "sdpa"
    options = {"attn_implementation": attention} if attention else {}
    model: torch.nn.Module = cls._from_config(config, dtype=dtype, **options)
    return model.eval()
