"""Read the folder that ``fsdp2`` or DeepSpeed saved as one whole checkpoint, in any job or in none."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distcore
from distcore_lightning import packages
from distcore_lightning.internals import replace, require

#: The key in a DeepSpeed checkpoint for weights that a callback has put in the place of the model's.
REPLACED_WEIGHTS = "distcore_state_dict"
#: The classes, beyond those that torch trusts, that DeepSpeed stores with its own state.
_DEEPSPEED_CLASSES = frozenset(
    {
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    }
)


def is_from_fsdp(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path, ".metadata").is_file()


def is_from_deepspeed(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and bool(_model_files(Path(path)))


def is_sharded(path: object) -> bool:
    return is_from_fsdp(path) or is_from_deepspeed(path)


def zero_layout(path: str | Path) -> tuple[int, bool]:
    """The number of ranks among which ZeRO divided a checkpoint, or 0 without ZeRO; and whether it was at stage 3."""
    is_stage_3 = _model_files(Path(path))[0].name.startswith("zero_pp_rank")
    return len(_optimizer_files(Path(path))), is_stage_3


def cannot_resume(path: str | Path, reason: str) -> distcore.DistcoreError:
    """The error for a checkpoint whose optimizer state does not fit this job."""
    saver = "ddp or on one device"
    if is_from_fsdp(path):
        saver = "fsdp2"
    elif is_from_deepspeed(path):
        ranks, is_stage_3 = zero_layout(path)
        saver = "deepspeed_stage_3" if is_stage_3 else "DeepSpeed below stage 3"
        if ranks:
            saver += f" with a world size of {ranks}"
    return distcore.DistcoreError(
        f"{path} was saved under {saver}, and {reason}, so its optimizer state cannot be loaded; resume as it was "
        "saved, or start a new run from its weights with load_from_checkpoint(); ddp and fsdp2 resume on any world size"
    )


def read_whole(path: str | Path, weights_only: bool | None, is_lazy: bool = False) -> dict[str, Any]:
    """A sharded checkpoint in the form of a single file's, without the optimizers' state.

    Args:
        path: The folder.
        weights_only: As for ``torch.load``. Only False lets the files hold any object.
        is_lazy: Whether stage 3's weights may be objects whose ``contiguous()`` reads them.
    """
    if is_from_deepspeed(path):
        return _read_deepspeed(Path(path), weights_only, is_lazy)
    import torch
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata, load

    metadata = FileSystemReader(path).read_metadata()
    weights: dict[str, Any] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if key.startswith("state_dict."):
            weights[key] = None  # for a module's extra state
            if isinstance(entry, TensorStorageMetadata):
                weights[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    load(weights, checkpoint_id=path, no_dist=True)
    checkpoint: dict[str, Any] = torch.load(Path(path, "meta.pt"), map_location="cpu", weights_only=weights_only)
    return checkpoint | {"state_dict": {key.removeprefix("state_dict."): value for key, value in weights.items()}}


def _read_deepspeed(path: Path, weights_only: bool | None, is_lazy: bool) -> dict[str, Any]:
    import torch

    if weights_only is not False:  # DeepSpeed's reader unpickles anything
        for file in (*_model_files(path), *_optimizer_files(path)):
            unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(file)) - _DEEPSPEED_CLASSES
            if unknown:
                raise distcore.DistcoreError(
                    f"{file} holds a {min(unknown)}, and loading that could run code; if you trust the checkpoint, "
                    "pass weights_only=False"
                )
    checkpoint: dict[str, Any] = torch.load(_model_files(path)[0], map_location="cpu", weights_only=False)
    weights = checkpoint.pop("module")
    ranks, is_stage_3 = zero_layout(path)
    if REPLACED_WEIGHTS in checkpoint:
        weights = checkpoint.pop(REPLACED_WEIGHTS)
    elif is_stage_3 or (ranks and not is_lazy):  # below stage 3, the module's own may be rounded to half precision
        if any(path.glob("*/offloaded_tensors")):
            raise distcore.DistcoreError(
                f"{path} has its weights in NVMe's swap files, which only the job that trains can read; evaluate "
                "without ckpt_path right after fit(), or offload to cpu"
            )
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        weights |= get_fp32_state_dict_from_zero_checkpoint(str(path), lazy_mode=is_lazy)
    return checkpoint | {"state_dict": weights}


def _model_files(path: Path) -> list[Path]:
    return sorted(path.glob("checkpoint/*mp_rank_00_model_states.pt"))


def _optimizer_files(path: Path) -> list[Path]:
    return sorted(path.glob("checkpoint/*_optim_states.pt"))


def teach_load_from_checkpoint() -> None:
    """Let ``load_from_checkpoint`` take a folder, in each copy of Lightning that is imported.

    It is a class method that knows of no Trainer, so nothing plainer than replacing its reader works.
    """
    for package in packages.TRAINER:
        saving = sys.modules.get(f"{package}.core.saving")
        if saving is not None:
            require(saving, "pl_load")
            if getattr(saving.pl_load, "func", None) is not _load_file_or_folder:
                replace(saving, "pl_load", functools.partial(_load_file_or_folder, saving.pl_load))


def _load_file_or_folder(load_file: Callable[..., Any], path: Any, map_location: Any = None, **keywords: Any) -> Any:
    if not is_sharded(path):
        return load_file(path, map_location=map_location, **keywords)
    import torch

    checkpoint = read_whole(path, keywords.get("weights_only", False))
    if isinstance(map_location, str | torch.device):
        weights = checkpoint["state_dict"]
        weights |= {name: value.to(map_location) for name, value in weights.items() if torch.is_tensor(value)}
    return checkpoint
