"""Show the Engine's check a model's values, and copy what a forward pass changes in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import mindspore
import numpy
from mindspore import Tensor, nn

from distcore_mindspore.runtime.tensors import overwrite

_CHUNK_ELEMENTS = 1 << 20


def chunks_of(tensor: Tensor) -> Iterator[numpy.typing.NDArray[numpy.float64]]:
    """The elements in float64, a few megabytes at a time. NumPy does the sums, since Ascend has no float64."""
    flat = (tensor.float() if tensor.dtype == mindspore.bfloat16 else tensor).asnumpy().reshape(-1)
    if flat.dtype.kind not in "biuf":
        return
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        yield flat[start : start + _CHUNK_ELEMENTS].astype(numpy.float64)


def rates_of(optimizer: Any) -> list[float]:
    """The learning rate of the next update, for each of the optimizer's parameters."""
    if not isinstance(optimizer, nn.Optimizer):  # one of mindspore.experimental.optim or mint.optim
        groups = getattr(optimizer, "param_groups", ())
        rates = {id(parameter): float(group["lr"]) for group in groups for parameter in group["params"]}
        return [rates.get(id(parameter), 0.0) for parameter in optimizer.parameters]
    rate = optimizer.get_lr()
    if optimizer.is_group_lr:
        return [float(own) for own in rate]
    return [float(rate)] * len(optimizer.parameters)


def statistics_of(model: nn.Cell) -> dict[str, Tensor]:
    """Its buffers. Batch normalisation and most cells keep theirs as vectors that are frozen parameters."""
    frozen = {name: param for name, param in model.parameters_and_names() if not param.requires_grad and param.ndim < 2}
    return dict(model.named_buffers()) | frozen


def restore_statistics(model: nn.Cell, copies: Mapping[str, Tensor]) -> None:
    """A buffer that has changed its shape is a cache, and stays as it is."""
    for name, tensor in statistics_of(model).items():
        if name in copies and copies[name].shape == tensor.shape:
            overwrite(tensor, copies[name])
