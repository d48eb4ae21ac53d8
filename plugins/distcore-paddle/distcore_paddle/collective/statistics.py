"""Copy what a forward pass changes in a model, so that a skipped step can put it back."""

from __future__ import annotations

from collections.abc import Mapping

import paddle
from paddle import Tensor, nn

from distcore_paddle.collective.workarounds import tensors
from distcore_paddle.collective.workarounds.layer_internals import all_layers, own_tensors

#: A tensor's layer, and its name in that layer.
Place = tuple[int, str]


def _statistics_of(model: nn.Layer) -> dict[Place, Tensor]:
    """Its buffers. Batch and spectral normalisation keep theirs as vectors that are frozen parameters."""
    found = {}
    for layer in all_layers(model):
        parameters, buffers = own_tensors(layer)
        for name, parameter in parameters.items():
            if parameter is not None and parameter.stop_gradient and parameter.ndim < 2:
                found[id(layer), name] = parameter
        for name, buffer in buffers.items():
            if buffer is not None:
                found[id(layer), name] = buffer
    return {place: tensor for place, tensor in found.items() if tensors.has_values(tensor) and tensor.is_dense()}


def has_statistics(model: nn.Layer) -> bool:
    """Whether it has a place for any, whatever has been put there on this rank."""
    return any(buffers or "_mean" in parameters for parameters, buffers in map(own_tensors, all_layers(model)))


def copy_statistics(model: nn.Layer) -> dict[Place, Tensor]:
    return {place: tensor.detach().clone() for place, tensor in _statistics_of(model).items()}


def restore_statistics(model: nn.Layer, copies: Mapping[Place, Tensor]) -> None:
    """A buffer that has changed its shape is a cache, and stays as it is."""
    with paddle.no_grad():
        for place, tensor in _statistics_of(model).items():
            if place in copies and copies[place].shape == tensor.shape:
                paddle.assign(copies[place], tensor)
