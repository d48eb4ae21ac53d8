"""Mixed precision: the weights stay in fp32, and MindSpore chooses the operators that run in half precision."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import mindspore
from mindspore import Parameter, amp, nn

import distcore

Forward = TypeVar("Forward", bound=Callable[..., object])
_HALF_TYPES = {"bf16": mindspore.bfloat16, "fp16": mindspore.float16}


def in_precision(forward: Forward, precision: str) -> Forward:
    """A cell or a function, set to run in the config's precision."""
    if precision != "fp32":
        forward = amp.auto_mixed_precision(forward, "auto", _HALF_TYPES[precision])
    return forward


def keep_master_weights(model: nn.Cell, precision: str) -> None:
    """Convert half-precision weights to fp32, since most updates are too small to change them otherwise.

    Frozen weights keep their type under mixed precision. In fp32 they cannot: MindSpore's operators do not mix types.
    """
    for parameter in model.get_parameters():
        if parameter.dtype in _HALF_TYPES.values() and (parameter.requires_grad or precision == "fp32"):
            parameter.set_dtype(mindspore.float32)


def require_master_weights(trained: Iterable[Parameter], precision: str) -> None:
    """Once an optimizer has made its state in their type, it is too late to convert the weights."""
    for parameter in trained:
        if parameter.dtype in _HALF_TYPES.values() and precision == "fp32":
            raise distcore.DistcoreError(
                f"{parameter.name} is in {parameter.dtype}, which rounds most updates away, although the precision is "
                "fp32; call set_dtype(mindspore.float32) on it before you make the optimizer, or use strategy.engine()"
            )
