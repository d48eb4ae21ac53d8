"""Small gradients in one tensor, so that summing, measuring and scaling them each take one operation."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from paddle import Tensor

from distcore_paddle.collective.workarounds import tensors

#: A gradient of this many elements stays where it is. Copying it would cost more than a collective of its own.
_LARGE = 2**18
_MOST_ELEMENTS = 2**23


class Bucket:
    """The gradients of parameters that are alike. If there are several, each becomes a view of ``gradient``."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.first = parameters[0]
        self.is_clipped = _is_clipped(self.first)
        self.gradient = tensors.join_gradients(parameters) if len(parameters) > 1 else tensors.gradient_of(self.first)

    def scale(self, factor: float) -> None:
        if self.gradient.is_selected_rows():  # a sparse gradient cannot be scaled in place
            self.first.grad = self.gradient.scale(factor)
        else:
            self.gradient.scale_(factor)


def buckets_of(parameters: Sequence[Tensor], kept_apart: Container[int]) -> list[Bucket]:
    """Every rank makes the same ones."""
    groups: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in parameters:
        size = math.prod(parameter.shape)
        if not 0 < size < _LARGE or id(parameter) in kept_apart:
            groups.append([parameter])
            continue
        kind = (parameter.dtype, _is_clipped(parameter))
        group, elements = filling.get(kind, ([], _MOST_ELEMENTS))
        if elements >= _MOST_ELEMENTS:
            group = []
            elements = 0
            groups.append(group)
        group.append(parameter)
        filling[kind] = (group, elements + size)
    return [Bucket(group) for group in groups]


def _is_clipped(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "need_clip", True))
