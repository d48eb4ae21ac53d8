"""Clip and apply gradients, unless they are not finite. The Engine runs this eagerly, and ``prepare()`` compiles it."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import math
from collections.abc import Callable

import mindspore
import numpy
from mindspore import Tensor, ops

Gradients = tuple[Tensor, ...]


def global_norm(gradients: Gradients) -> Tensor:
    norm: Tensor = ops.stack([_sum(ops.square(gradient.float())) for gradient in gradients]).sum().sqrt()
    return norm


def absolute_sum(gradients: Gradients) -> Tensor:
    """The size of the sum of all elements. It shows a NaN or an infinity as the norm does, in far less time."""
    size: Tensor = ops.stack([_sum(gradient.float()) for gradient in gradients]).sum().abs()
    return size


def _sum(tensor: Tensor) -> Tensor:
    """On a CPU, MindSpore sums the rows of a matrix many times faster than the whole of it."""
    total: Tensor = (tensor.sum(-1) if tensor.ndim > 1 else tensor).sum()
    return total


def global_norm_as_float(gradients: Gradients) -> float:
    """On a CPU, NumPy reads the same memory many times faster than MindSpore's kernels do."""
    if mindspore.get_context("device_target") != "CPU":
        return float(global_norm(gradients))
    return math.sqrt(sum(float(numpy.vdot(array, array)) for array in map(Tensor.asnumpy, gradients)))


def apply_update(
    optimizer: Callable[[Gradients], object],
    gradients: Gradients,
    scale: Tensor | float,
    norm: Tensor | float,
    max_norm: float | None,
) -> None:
    """Apply ``gradients`` times ``scale``. ``norm`` is that product's; without clipping, it need only be finite."""
    if norm < math.inf:
        if max_norm is not None:
            # The compiler gets the built-in max() of a tensor and a number wrong, with no error.
            scale = scale * max_norm / (ops.maximum if isinstance(norm, Tensor) else max)(norm, max_norm)
        if isinstance(scale, Tensor) or scale != 1:
            gradients = tuple([ops.mul(gradient, scale).astype(gradient.dtype) for gradient in gradients])
        optimizer(gradients)
