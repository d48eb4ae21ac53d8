"""Make a pretrained model whose weights stay in their files until each rank knows its share."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

import distcore
from distcore_torch.huggingface import files, internals
from distcore_torch.huggingface.files import Checkpoint, PieceReader
from distcore_torch.huggingface.internals import NeedsWholeModel
from distcore_torch.origins import Origins
from distcore_torch.stored import DeferredReads, StoredTensor

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_DTYPE_KEYWORDS = ("dtype", "torch_dtype")
_PLACING_KEYWORDS = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size")
_COMPARED_ROWS = 1024


def pretrained(
    name_or_folder: str | os.PathLike[str], *, model_class: type | None = None, **keywords: Any
) -> Callable[[], PreTrainedModel]:
    """Return a function that makes a Transformers model in training mode, to pass to ``strategy.engine``.

    Where the config splits the model, each rank reads only its share of the safetensors files. That also holds when
    the function is called inside another factory, such as ``lambda: get_peft_model(pretrained(name)(), lora)``.

    Args:
        name_or_folder: A repository on the Hub, or a folder that every node has.
        model_class: A model class or an Auto class. By default, the class that saved the checkpoint.
        keywords: Those of ``from_pretrained``, such as ``dtype``, ``revision`` or values of the model's config.
            A job whose precision is fp32 gets the model of ``dtype=torch.float32``.
    """
    name = os.fspath(name_or_folder)
    placing = [key for key in _PLACING_KEYWORDS if keywords.get(key) is not None]
    if placing:
        raise distcore.DistcoreError(f"the job's config places the model, so remove {placing[0]}= from pretrained()")

    def make_model() -> PreTrainedModel:
        origins = Origins.current()
        pinned = _pin_revision(name, keywords, origins)
        config, unused = _read_config(name, pinned)
        chosen: Any = model_class or _saved_class(config, keywords)
        is_quantised = bool(getattr(config, "quantization_config", None) or keywords.get("quantization_config"))
        asked = _asked_dtype(keywords)
        # A model computes some buffers in the type that it is built in, so widening it afterwards comes too late.
        is_widened = bool(origins and origins.is_fp32 and not is_quantised and asked != torch.float64)
        model = None
        reads = DeferredReads.current()
        if reads:
            try:
                if unused or is_quantised:
                    raise NeedsWholeModel(f"only from_pretrained() applies {[*unused, 'quantization_config'][0]}")
                model = _build_unread(name, chosen, config, pinned, reads, is_widened)
            except NeedsWholeModel as reason:
                if reads.is_split and dist.get_rank() == 0:
                    message = f"rank 0 loads the whole of {name} and sends the others their shares, because {reason}"
                    warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
        if model is None:
            dtype = {"dtype": torch.float32} if is_widened else {}
            others = {key: value for key, value in keywords.items() if not (is_widened and key in _DTYPE_KEYWORDS)}
            model = chosen.from_pretrained(name, **others, **dtype)
            if origins and origins.has_values and not is_quantised:
                _offer_loaded(model, name, pinned, origins)
        model.train()
        return model

    return make_model


def _pin_revision(name: str, keywords: Mapping[str, Any], origins: Origins | None) -> Mapping[str, Any]:
    """A branch may move between two requests, and nodes' caches may be of different ages."""
    if origins is None or os.path.exists(name):
        return keywords
    question = f"{name}@{keywords.get('revision')}"
    commit = origins.from_main_rank(question, lambda: files.resolve_commit(name, _hub_options(keywords)) or "")
    return {**keywords, "revision": commit} if commit else keywords


def _asked_dtype(keywords: Mapping[str, Any]) -> Any:
    """None stands for the checkpoint's own."""
    dtype = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    if dtype == "auto":
        return None
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _hub_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}


def _read_config(name: str, keywords: Mapping[str, Any]) -> tuple[PreTrainedConfig, list[str]]:
    """The model's config with ``keywords`` applied, and those of them that only ``from_pretrained`` knows."""
    given = keywords.get("config")
    rest = {key: value for key, value in keywords.items() if key not in ("config", *_DTYPE_KEYWORDS)}
    if isinstance(given, PreTrainedConfig):
        config = copy.deepcopy(given)
        unused = rest
    else:
        config, unused = transformers.AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **rest)
    config.name_or_path = name
    harmless = (*_HUB_KEYWORDS, "trust_remote_code", "low_cpu_mem_usage", "use_safetensors")
    return config, [key for key in rest if key in unused and key not in harmless]


def _saved_class(config: PreTrainedConfig, keywords: Mapping[str, Any]) -> type:
    is_remote = keywords.get("trust_remote_code") and hasattr(config, "auto_map")
    saved = config.architectures[0] if config.architectures and not is_remote else "AutoModelForCausalLM"
    found: type = getattr(transformers, saved, transformers.AutoModelForCausalLM)
    return found


def _build_unread(
    name: str,
    model_class: type,
    config: PreTrainedConfig,
    keywords: Mapping[str, Any],
    reads: DeferredReads,
    is_widened: bool,
) -> PreTrainedModel:
    internals.require_version()
    checkpoint = Checkpoint(name, _hub_options(keywords))
    dtype = torch.float32 if is_widened else _asked_dtype(keywords) or config.dtype or checkpoint.dtype
    # Unlike `with torch.device("meta")`, the hook leaves the buffers that no checkpoint has, such as rotary angles.
    with torch.random.fork_rng(devices=[]), nn.modules.module.register_module_parameter_registration_hook(_on_meta):
        model = internals.build(model_class, config, dtype, keywords.get("trust_remote_code"))
    state = model.state_dict(keep_vars=True)
    sources: dict[torch.Tensor, StoredTensor] = {}
    for key, pieces in internals.find_pieces(model, state, checkpoint.shapes).items():
        dtypes = (internals.loaded_dtype(model, key, state[key]),)
        stored = StoredTensor(state[key].shape, dtypes, PieceReader(checkpoint, pieces))
        if not _are_equal(sources.setdefault(state[key], stored), stored):
            raise NeedsWholeModel(f"its config ties {key} to a tensor with other values")
    missing = [key for key, tensor in state.items() if tensor not in sources]
    if missing:
        raise NeedsWholeModel(f"its files lack {missing[0]}")
    origins = Origins.current()
    if origins and reads.is_split:
        origins.note_shared_read(checkpoint, config.to_json_string())
    for tensor in dict.fromkeys(state.values()):
        if isinstance(tensor, nn.Parameter):
            reads.defer(tensor, sources[tensor])
            if origins:
                origins.offer(tensor, sources[tensor])
        else:
            tensor.data = sources[tensor].read()
    if model.can_generate():
        with suppress(OSError):  # the file is optional
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **_hub_options(keywords))
    return model


def _offer_loaded(model: PreTrainedModel, name: str, keywords: Mapping[str, Any], origins: Origins) -> None:
    """Tell the Engine where ``from_pretrained`` has found each parameter, if that can be worked out."""
    with suppress(NeedsWholeModel, OSError):
        internals.require_version()
        checkpoint = Checkpoint(name, _hub_options(keywords))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for key, pieces in internals.find_pieces(model, parameters, checkpoint.shapes).items():
            parameter = parameters[key]
            origins.offer(parameter, StoredTensor(parameter.shape, (parameter.dtype,), PieceReader(checkpoint, pieces)))


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:  # torch declares None, and uses the result
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first is second:
        return True
    regions = [(slice(start, start + _COMPARED_ROWS),) for start in range(0, (*first.shape, 1)[0], _COMPARED_ROWS)]
    return all(torch.equal(first.read(region), second.read(region)) for region in regions)
