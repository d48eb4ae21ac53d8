"""Describe a Transformers or PEFT model in a save, so that its weights can be exported without the script."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import distcore
from distcore_torch.huggingface.models import find_transformer, is_a


def describe(model: nn.Module) -> dict[str, Any] | None:
    """The model's class and configs as plain data; None for a model of another kind."""
    transformer = find_transformer(model)
    if transformer is None:
        return None
    adapters: Any = model.peft_config if is_a(model, "PeftModel") else {}
    try:
        configs = {"config.json": transformer.config.to_json_string()}
        if getattr(transformer, "generation_config", None) is not None:
            configs["generation_config.json"] = transformer.generation_config.to_json_string()
        return {
            "class": type(transformer).__name__,
            "name": str(transformer.config.name_or_path),
            "base": os.path.realpath(transformer.config.name_or_path) if transformer.config.name_or_path else "",
            "configs": configs,
            "adapters": {name: json.dumps(config.to_dict(), default=sorted) for name, config in adapters.items()},
        }
    except (TypeError, ValueError):  # a config that JSON cannot hold is no reason to lose a save
        return None


def write_configs(described: Mapping[str, Any], folder: Path) -> None:
    for name, text in described["configs"].items():
        (folder / name).write_text(text, encoding="utf-8")


def rebuild(described: Mapping[str, Any]) -> nn.Module | None:
    """The model on the meta device; or None, with a warning, if its class is in the script or in remote code."""
    try:
        import transformers
    except ModuleNotFoundError:
        raise distcore.DistcoreError("it holds a Transformers model; run: pip install transformers") from None
    own_name = described["class"]
    model_class = getattr(transformers, own_name, None)
    if model_class is None:
        message = f"Transformers has no class {own_name}, so its whole state is written under the model's own names"
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
        return None
    with tempfile.TemporaryDirectory() as folder:
        write_configs(described, Path(folder))
        config = model_class.config_class.from_pretrained(folder)
        config.name_or_path = described["name"]
        with torch.device("meta"):
            model = model_class(config)
        if "generation_config.json" in described["configs"]:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return _with_adapters(model, described["adapters"]) if described["adapters"] else model


def _with_adapters(model: Any, adapters: Mapping[str, str]) -> nn.Module:
    try:
        import peft
    except ModuleNotFoundError:
        raise distcore.DistcoreError("it holds a PEFT model; run: pip install peft") from None
    for number, (name, text) in enumerate(adapters.items()):
        settings = json.loads(text)
        # Some ways of initialising an adapter read the base model's values, and there are none here.
        plain = {key: True for key in settings if key in ("init_lora_weights", "init_weights")}
        config = peft.PeftConfig.from_peft_type(**settings | plain)
        if number:
            model.add_adapter(name, config, low_cpu_mem_usage=True)
        else:
            model = peft.get_peft_model(model, config, name, low_cpu_mem_usage=True)
        vars(model.peft_config[name]).update({key: settings[key] for key in plain})
    wrapped: nn.Module = model
    return wrapped
