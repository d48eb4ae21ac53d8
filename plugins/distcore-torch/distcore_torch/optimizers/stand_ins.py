"""Small tensors that stand in for an optimizer's parameters, and the ways in which a layout divides them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from distcore_torch.dtensors import is_dtensor

#: What a rank's optimizer gets: some of the parameters; a DTensor for each; or a slice of each group, flattened.
Division = Literal["parameters", "rows", "flat"]
#: Tensors by the parameter whose place each takes.
Tensors = dict[torch.Tensor, torch.Tensor]
#: From a whole tensor for each stand-in, to the tensors that this rank holds.
Divide = Callable[[Tensors], Tensors]

_SMALLEST_CUT = 6
#: Two, so that ranks that are given whole parameters get different ones.
_OF_EACH_KIND = 2


@dataclass(frozen=True, eq=False)
class StandIn:
    parameter: torch.Tensor
    group: int
    shape: tuple[int, ...]


def choose(optimizer: Optimizer) -> list[StandIn]:
    """Return stand-ins for each kind of parameter that the optimizer trains, by its shape and its group's settings."""
    stand_ins = []
    counts: Counter[object] = Counter()
    has_trainable = any(parameter.requires_grad for group in optimizer.param_groups for parameter in group["params"])
    for index, group in enumerate(optimizer.param_groups):
        switches = _switches(group)
        for parameter in group["params"]:
            if has_trainable and not parameter.requires_grad:
                continue
            shape = _small_shape(parameter)
            kind = (switches, shape, getattr(parameter, "placements", None))
            counts[kind] += 1
            if counts[kind] <= _OF_EACH_KIND:
                stand_ins.append(StandIn(parameter, index, shape))
    return stand_ins


def _switches(group: Mapping[str, Any]) -> str:
    """What may select another rule, such as a weight decay of zero. Rates that differ by layer select none."""
    numbers = {key: bool(value) for key, value in group.items() if isinstance(value, int | float)}
    words = {key: value for key, value in group.items() if isinstance(value, str)}
    return repr([numbers, words])


def _small_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """A shape with the same short dimensions and the same longest one, whose shards are as even or uneven."""
    shape = []
    for dimension, size in enumerate(parameter.shape):
        shards = _shards_along(parameter, dimension)
        cut = shards * math.ceil(_SMALLEST_CUT / shards)
        if size == max(parameter.shape):
            cut *= 2
        shape.append(min(size, cut + size % shards))
    return tuple(shape)


def _shards_along(parameter: torch.Tensor, dimension: int) -> int:
    if not is_dtensor(parameter):
        return 1
    axes = [axis for axis, place in enumerate(parameter.placements) if getattr(place, "dim", None) == dimension]
    return math.prod(parameter.device_mesh.size(axis) for axis in axes)


def divider(division: Division, stand_ins: Sequence[StandIn], rank: int, ranks: int) -> Divide:
    """Return the function that gives this rank's tensors. Two parts show as much as any number would."""
    parts = min(ranks, 2)
    part = rank % parts

    def some_parameters(whole: Tensors) -> Tensors:
        return dict(list(whole.items())[part::parts])

    def flat_slices(whole: Tensors) -> Tensors:
        slices = {}
        for group in sorted({stand_in.group for stand_in in stand_ins}):
            members = [stand_in.parameter for stand_in in stand_ins if stand_in.group == group]
            flat = torch.cat([whole[parameter].flatten() for parameter in members])
            own = flat.tensor_split(parts)[part]
            if len(own):
                slices[members[0]] = own
        return slices

    dividers: dict[Division, Divide] = {"parameters": some_parameters, "flat": flat_slices, "rows": _distributed}
    return dividers[division]


def _distributed(whole: Tensors) -> Tensors:
    from torch.distributed.tensor import distribute_tensor

    divided = dict(whole)
    for parameter, tensor in whole.items():
        if is_dtensor(parameter):
            divided[parameter] = distribute_tensor(
                tensor, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
    return divided
