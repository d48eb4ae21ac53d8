"""Dropout that follows MindSpore's default generator, which the Engine seeds for each micro-batch.

MindSpore's own dropout keeps its random state inside a kernel, where nothing can seed or save it. So during the
Engine's passes, its masks are made here.
"""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mindspore
import numpy
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.ops.function import nn_func

from distcore_mindspore.runtime import device, internals

Shape = tuple[int, ...]
_WORD = 1 << 32
#: Odd factors that mix the bits of a word well, and are small enough that no product overflows 64 bits.
_MIXERS = (0x7FEB352D, 0x46CA68B5)


class SeededDropout:
    """One Engine's replacement for the dropout of ``nn`` and ``ops``. That of ``mint`` needs none."""

    def __init__(self, model: nn.Cell) -> None:
        #: A compiled graph cannot read the generator, so it has this for its random state.
        self._key = Parameter(Tensor(0, mindspore.int64), "distcore_dropout_key", requires_grad=False)
        self._has_jitted_cell = any(internals.is_jitted(cell.construct) for _, cell in model.cells_and_names())
        self._needs_key = False
        self._eager_patches = _eager_patches()
        self._compiled_patches = _compiled_patches(self._key)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Enter it in the script's own execution mode."""
        self._needs_key = self._has_jitted_cell or device.is_graph_mode()
        with self._eager_patches.applied(), self._compiled_patches.applied() if self._needs_key else nullcontext():
            yield

    def begin_pass(self) -> None:
        """Call it once the generator has been seeded."""
        if self._needs_key:
            ops.assign(self._key, Tensor(_next_generator().integers(_WORD), mindspore.int64))


def _next_generator() -> numpy.random.Generator:
    """Going through MindSpore's generator also lets a recomputed layer draw the same mask again."""
    return numpy.random.default_rng([number % (1 << 64) for number in internals.advance_default_generator()])


def _mask_shape(shape: Shape, spatial_dimensions: int) -> Shape:
    """The dropouts for images drop whole channels."""
    return shape[: len(shape) - spatial_dimensions] + (1,) * spatial_dimensions


def _eager_patches() -> internals.Patches:
    """Every dropout ends in a call of one of three primitives."""

    def replacement(spatial_dimensions: int) -> Callable[[Any], object]:
        def call(primitive: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
            shape = _mask_shape(inputs.shape, spatial_dimensions)
            keep = primitive.keep_prob
            if mindspore.get_context("device_target") == "Ascend":
                mask = (mint.rand(shape) < keep).float()
                return inputs * (mask / (keep or 1)).astype(inputs.dtype), mask
            is_kept = numpy.asarray(_next_generator().random(shape, numpy.float32) < keep)
            factors = Tensor.from_numpy(numpy.asarray(is_kept * numpy.float32(1 / (keep or 1))))
            return inputs * factors.astype(inputs.dtype), Tensor.from_numpy(is_kept)

        return lambda _: call

    patches = internals.Patches()
    for primitive, spatial_dimensions in ((ops.Dropout, 0), (ops.Dropout2D, 2), (ops.Dropout3D, 3)):
        patches.add(primitive, "__call__", replacement(spatial_dimensions))
    return patches


def _compiled_patches(key: Parameter) -> internals.Patches:
    """The compiler calls no primitive, so the cells and functions are replaced by ones that it can compile."""

    def drop(inputs: Tensor, keep: float, spatial_dimensions: int, is_training: bool) -> Tensor:
        if not is_training or keep == 1:
            return inputs
        shape = _mask_shape(inputs.shape, spatial_dimensions)
        size = 1
        for length in shape:
            size *= length
        own_key = ops.bitwise_and(key * 1664525 + 1013904223, _WORD - 1)
        ops.assign(key, own_key)
        # Each element's number is a hash of its place and the key.
        words = ops.arange(size)
        for mixer in _MIXERS:
            words = ops.bitwise_xor(words, own_key)
            words = ops.bitwise_and(ops.bitwise_xor(words, words // 65536) * mixer, _WORD - 1)
        is_kept = (words < int(keep * _WORD)).reshape(shape)
        dropped: Tensor = inputs * is_kept.astype(inputs.dtype) * (1 / keep if keep > 0 else 0.0)
        return dropped

    def dropout(input: Tensor, p: float = 0.5, training: bool = True, seed: int | None = None) -> Tensor:
        return drop(input, 1 - p, 0, training)

    def dropout1d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        return drop(input, 1 - p, 1, training)

    def dropout2d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        return drop(input, 1 - p, 2, training)

    def dropout3d(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        return drop(input, 1 - p, 3, training)

    def construct(self: nn.Cell, x: Tensor) -> Tensor:
        return drop(x, self.keep_prob if self.p is None else 1 - self.p, 0, self.training)

    def construct1d(self: nn.Cell, x: Tensor) -> Tensor:
        return drop(x, 1 - self.p, 1, self.training)

    def construct2d(self: nn.Cell, x: Tensor) -> Tensor:
        return drop(x, self.keep_prob, 2, self.training)

    def construct3d(self: nn.Cell, x: Tensor) -> Tensor:
        return drop(x, self.keep_prob, 3, self.training)

    replacements: list[tuple[object, str, object]] = [
        *((ops, function.__name__, function) for function in (dropout, dropout1d, dropout2d, dropout3d)),
        (nn_func, "_inner_dropout", dropout),  # attention's
        (nn.Dropout, "construct", construct),
        (nn.Dropout1d, "construct", construct1d),
        (nn.Dropout2d, "construct", construct2d),
        (nn.Dropout3d, "construct", construct3d),
    ]
    patches = internals.Patches()
    for owner, name, replacement in replacements:
        patches.add(owner, name, lambda own, new=replacement: new if _is_mindspores(own) else own)  # type: ignore[misc]
    return patches


def _is_mindspores(function: object) -> bool:
    """False for one that has been replaced already, as when ``distcore verify`` turns dropout off."""
    return function.__module__.startswith("mindspore.")
