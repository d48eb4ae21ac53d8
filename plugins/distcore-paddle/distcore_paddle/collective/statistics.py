"""Copy what a forward pass changes in a model, so that a skipped step can put it back."""

from __future__ import annotations

from collections.abc import Mapping

import paddle
from paddle import Tensor, nn

from distcore_paddle.collective.workarounds import tensors


def _statistics_of(model: nn.Layer) -> dict[str, Tensor]:
    """Its buffers. Batch and spectral normalisation keep theirs as vectors that are frozen parameters."""
    frozen = {name: param for name, param in model.named_parameters() if param.stop_gradient and param.ndim < 2}
    statistics = dict(model.named_buffers()) | frozen
    return {name: tensor for name, tensor in statistics.items() if tensors.has_values(tensor) and tensor.is_dense()}


def copy_statistics(model: nn.Layer) -> dict[str, Tensor]:
    with paddle.no_grad():
        return {name: tensor.clone() for name, tensor in _statistics_of(model).items()}


def restore_statistics(model: nn.Layer, copies: Mapping[str, Tensor]) -> None:
    """A buffer that has changed its shape is a cache, and stays as it is."""
    with paddle.no_grad():
        for name, tensor in _statistics_of(model).items():
            if name in copies and copies[name].shape == tensor.shape:
                paddle.assign(copies[name], tensor)
