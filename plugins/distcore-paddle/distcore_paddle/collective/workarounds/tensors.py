"""Changes to parameters and gradients that Paddle has no public way to make in place. Paddle 3.0 to 3.3."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from distcore_paddle.workarounds import replace

HALF_PRECISION = (paddle.float16, paddle.bfloat16)


def has_values(tensor: Tensor) -> bool:
    """False for a buffer that a layer has only declared, such as the dropout state of an LSTM."""
    return bool(tensor._is_initialized())


def cast_to_fp32(parameter: Tensor) -> None:
    """``Layer.to`` would also cast the frozen parameters, and float64 ones."""
    cast = parameter.detach().astype("float32")  # named, since get_tensor() does not keep it alive
    parameter.value().get_tensor()._share_data_with(cast.value().get_tensor())


def use_dense_gradients(model: nn.Layer) -> list[str]:
    """Make every sparse Embedding's gradient dense, so that the ranks can average it, and return their names."""
    layers = model.named_sublayers(include_self=True)
    sparse = {name: layer for name, layer in layers if isinstance(layer, nn.Embedding) and layer._sparse}
    for layer in sparse.values():
        replace(layer, "_sparse", False)
    return list(sparse)


def gradient_of(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def make_gradient_contiguous(parameter: Tensor) -> None:
    """A weight that is used transposed gets a transposed gradient, which the collectives refuse."""
    gradient_of(parameter).contiguous()  # unlike torch's, it changes the tensor itself


def squared_norms(gradients: Sequence[Tensor]) -> list[float]:
    """They come to the host in one copy."""
    if not gradients:
        return []
    squares = [_squared_norm(gradient) for gradient in gradients]
    joined = paddle.stack(squares) if len(squares) > 1 else squares[0]
    return [float(square) for square in joined.numpy().flat]


def _squared_norm(gradient: Tensor) -> Tensor:
    if gradient.is_selected_rows():
        gradient = paddle.nn.clip.merge_selected_rows(gradient)._get_tensor_from_selected_rows()
    if gradient.dtype != paddle.float32:
        gradient = gradient.astype("float32")
    squared: Tensor = paddle._C_ops.squared_l2_norm(gradient)
    return squared


def join_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Copy the gradients into one vector, and make each a view of its part, as fleet's fused buffers do."""
    vectors = [paddle._C_ops.reshape(gradient_of(parameter), [-1]) for parameter in parameters]
    joined: Tensor = paddle._C_ops.concat(vectors, 0)
    start = 0
    for parameter in parameters:
        shape = parameter.shape
        stop = start + math.prod(shape)
        part = joined._slice(start, stop)
        part.get_tensor()._set_dims(shape)
        parameter._copy_gradient_from(part)
        start = stop
    return joined


def overwrite(tensor: Tensor, array: NDArray[Any]) -> None:
    """Give a parameter or a buffer stored values. It keeps its type, unless that would round an fp32 weight."""
    value = paddle.to_tensor(array)
    if not has_values(tensor):
        paddle.assign(value, tensor)
        return
    if tensor.dtype in HALF_PRECISION and value.dtype == paddle.float32:
        cast_to_fp32(tensor)
    tensor.set_value(value.astype(tensor.dtype))
