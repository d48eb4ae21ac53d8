"""Paddle's tensors as the bytes of a file, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

import distcore


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def lazy(tensor: Tensor, is_copied: bool = False) -> distcore.LazyTensor:
    """Its values when they are read, or else those that it has now."""
    if is_copied:
        return lazy_array(tensor.numpy(), dtype_name(tensor))
    return distcore.LazyTensor(dtype_name(tensor), tuple(tensor.shape), lambda: bytes_of(tensor.numpy()))


def lazy_array(array: NDArray[Any], dtype: str | None = None) -> distcore.LazyTensor:
    """Paddle has no uint16, and gives bfloat16 to NumPy as that."""
    dtype = dtype or array.dtype.name.replace("uint16", "bfloat16")
    return distcore.LazyTensor(dtype, array.shape, lambda: bytes_of(array))


def read_array(stored: distcore.LazyTensor) -> NDArray[Any]:
    return np.frombuffer(stored.read(), stored.dtype.replace("bfloat16", "uint16")).reshape(stored.shape)


def converted(stored: distcore.LazyTensor, dtype: str | None) -> distcore.LazyTensor:
    if dtype in (None, stored.dtype) or not stored.is_floating_point:
        return stored
    assert dtype is not None

    def read() -> memoryview:
        tensor = paddle.to_tensor(read_array(stored), place=paddle.CPUPlace())
        return bytes_of(tensor.astype(getattr(paddle, dtype)).numpy())

    return distcore.LazyTensor(dtype, stored.shape, read)
