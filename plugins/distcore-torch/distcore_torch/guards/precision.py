"""Convert weights that were stored in half precision to fp32, since most updates would otherwise be rounded away."""

from __future__ import annotations

import torch
from torch import nn

import distcore
from distcore_torch.dtensors import is_dtensor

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
    if not narrow:
        return False
    for parameter in narrow:
        _widen_in_place(parameter)
    for buffer in model.buffers():
        buffer.data = widened(buffer.data)
    return True


def widen_thawed(parameter: nn.Parameter, name: str) -> None:
    """Convert a matrix that ``widen_weights`` left in half precision, and that the script has thawed since."""
    if is_dtensor(parameter):
        raise distcore.DistcoreError(
            f"{name} was sharded in {parameter.dtype}, and cannot be trained in that type, which rounds most updates "
            "away; convert it with float() before the model is sharded"
        )
    _widen_in_place(parameter)


def _widen_in_place(parameter: nn.Parameter) -> None:
    gradient = parameter.grad
    parameter.grad = None
    parameter.data = parameter.data.float()
    parameter.grad = None if gradient is None else gradient.float()


def widen_inputs(
    _: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A forward pre-hook, for a script that casts its inputs to the type in which it loaded the model."""

    def widen(value: object) -> object:
        return widened(value) if isinstance(value, torch.Tensor) else value

    return tuple(map(widen, arguments)), {name: widen(value) for name, value in keywords.items()}
