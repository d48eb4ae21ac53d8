"""Move a model to its device by its own ``to``, which knows of state that is neither a parameter nor a buffer.

torchmetrics moves its sums there, and a recurrent layer packs its weights for cuDNN.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from distcore_torch.intercepting import Function, Interceptor


def to_device(model: nn.Module, device: torch.device, *, with_parameters: bool) -> None:
    """Move the model. The parameters of one that is yet to be split stay behind, since all of them may not fit."""
    if with_parameters:
        model.to(device)
        return
    with _LeavingParameters():
        model.to(device)


def pack_recurrent_weights(model: nn.Module) -> None:
    """For a model whose parameters have been moved one by one."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


class _LeavingParameters(Interceptor):
    def intercept(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        moved = args[0] if func is torch.Tensor.to else None
        if isinstance(moved, nn.Parameter) or (isinstance(moved, torch.Tensor) and moved.is_meta):
            return moved
        return func(*args, **kwargs)
