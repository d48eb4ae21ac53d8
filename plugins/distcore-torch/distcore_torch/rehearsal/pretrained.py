"""Make Transformers' ``from_pretrained`` build its model from the config alone, so that no weights are fetched."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_MODULE = "transformers.modeling_utils"


def skip_weights() -> None:
    """Importing Transformers takes seconds, so wait until the script does."""
    sys.meta_path.insert(0, _AfterImport())


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                module.PreTrainedModel.from_pretrained = classmethod(_from_config)

            vars(spec.loader)["exec_module"] = execute_and_patch
        return spec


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
    options = {"attn_implementation": "sdpa" if "flash" in attention else attention} if attention else {}
    model: torch.nn.Module = cls._from_config(config, dtype=dtype, **options)
    return model.eval()
