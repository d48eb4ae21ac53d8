"""Convert weights that were stored in half precision to fp32, since most updates would otherwise be rounded away."""

from __future__ import annotations

import torch
from torch import nn

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if is_half(tensor) else tensor


def widen_weights(model: nn.Module, precision: str) -> bool:
    """Convert the weights to fp32 in place, and return whether there were any to convert.

    A frozen matrix that already has the job's precision keeps it, which halves the memory of a LoRA job's base model.
    Frozen vectors are converted, since autocast does not reconcile a normalisation layer's types on every device.
    """
    narrow = [
        parameter
        for parameter in model.parameters()
        if is_half(parameter)
        and (parameter.requires_grad or parameter.ndim < 2 or parameter.dtype != HALF_TYPES.get(precision))
    ]
    for tensor in (*narrow, *model.buffers()) if narrow else ():
        tensor.data = widened(tensor.data)
    return bool(narrow)


def widen_inputs(
    _: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A forward pre-hook, for a script that casts its inputs to the type in which it loaded the model."""

    def widen(value: object) -> object:
        return widened(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(widen, arguments)), {name: widen(value) for name, value in keywords.items()}
