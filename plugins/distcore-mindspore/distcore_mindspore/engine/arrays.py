"""MindSpore's tensors as the bytes of a file, and back."""

from __future__ import annotations

import mindspore
import numpy
from mindspore import Tensor

import distcore
from distcore_mindspore.runtime.tensors import initialised


def lazy(tensor: Tensor) -> distcore.LazyTensor:
    return distcore.LazyTensor(str(tensor.dtype).lower(), tuple(tensor.shape), lambda: _bytes_of(tensor))


def read_tensor(stored: distcore.LazyTensor) -> Tensor:
    dtype = getattr(mindspore, "bool_" if stored.dtype == "bool" else stored.dtype)
    numpy_type = Tensor(0, dtype).asnumpy().dtype  # bfloat16 is none of NumPy's own
    return Tensor(numpy.frombuffer(stored.read(), numpy_type).reshape(stored.shape), dtype)


def converted(stored: distcore.LazyTensor, dtype: str | None) -> distcore.LazyTensor:
    if dtype is None or dtype == stored.dtype or not stored.is_floating_point:
        return stored
    wanted = getattr(mindspore, dtype)
    return distcore.LazyTensor(dtype, stored.shape, lambda: _bytes_of(read_tensor(stored).astype(wanted)))


def _bytes_of(tensor: Tensor) -> memoryview:
    return numpy.ascontiguousarray(initialised(tensor).asnumpy()).reshape(-1).view(numpy.uint8).data
