"""What Transformers does inside ``from_pretrained`` and ``save_pretrained``, for which it has no public name.

Those two handle a whole model at once, and a rank needs one tensor at a time. Where the installed version lacks these
parts, or a checkpoint needs more than renaming and stacking, ``NeedsWholeModel`` sends the caller back to those two.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from distcore_torch.dtensors import Region

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class NeedsWholeModel(Exception):
    """Its message says why the model cannot be read or written tensor by tensor."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """One tensor of a checkpoint, and its place in the model's. An expert's matrix lacks the first dimension there."""

    key: str
    region: Region


def require_version() -> None:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping  # noqa: F401
        from transformers.core_model_loading import rename_source_key, revert_weight_conversion  # noqa: F401
    except ImportError as error:
        raise NeedsWholeModel("this version of Transformers converts checkpoints in another way than 5.27") from error


def build(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype, trusted: object) -> PreTrainedModel:
    model: PreTrainedModel
    if hasattr(model_class, "from_config"):  # an Auto class
        model = model_class.from_config(config, dtype=dtype, trust_remote_code=trusted)
    else:
        model = model_class._from_config(config, dtype=dtype)
    return model


def loaded_dtype(model: PreTrainedModel, name: str, tensor: torch.Tensor) -> torch.dtype:
    """A model may keep some of its modules in fp32, whatever type is asked for."""
    plan: dict[str, torch.dtype] = getattr(model, "_get_dtype_plan", lambda _: {})(model.config.dtype)
    return next((dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), name)), tensor.dtype)


def checkpoint_shapes(model: PreTrainedModel, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    """The tensors that ``save_pretrained`` would write for ``state``, which is on the meta device."""
    from transformers.core_model_loading import revert_weight_conversion

    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept = {name: tensor for name, tensor in state.items() if name not in ignored}
    return {key: tensor.shape for key, tensor in revert_weight_conversion(model, kept).items()}


def find_pieces(
    model: PreTrainedModel, state: Mapping[str, torch.Tensor], shapes: Mapping[str, Sequence[int]]
) -> dict[str, list[Piece]]:
    """For each name in ``state`` that a checkpoint of these ``shapes`` has, the pieces that make it up."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [change for change in transforms if isinstance(change, loading.WeightRenaming)]
    converters = [change for change in transforms if isinstance(change, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix = model.base_model_prefix
    entries = dict(state)
    keys: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, entries)
        if name not in state and key in state:
            name = key
            pattern = None
        if name in state:
            keys[name][pattern].append(key)
    pieces = {}
    for name, found in keys.items():
        if None in found:
            pieces[name] = [Piece(key, tuple(slice(0, size) for size in shapes[key])) for key in found[None]]
        else:
            converter = by_pattern[next(filter(None, found))]
            lists = [found[pattern] for pattern in converter.source_patterns if pattern in found]
            pieces[name] = _join(name, converter.operations, lists, shapes)
        _require_cover(name, state[name].shape, pieces[name])
    return pieces


def _join(
    name: str, operations: Sequence[Any], lists: Sequence[Sequence[str]], shapes: Mapping[str, Sequence[int]]
) -> list[Piece]:
    """Experts are stacked along a new first dimension, and fused projections are then laid end to end."""
    kinds = [type(operation).__name__ for operation in operations]
    is_stacked = kinds[0] == "MergeModulelist" and operations[0].dim == 0
    later_kinds = kinds[1:] if is_stacked else kinds
    if later_kinds != ["Concatenate"] and (later_kinds or len(lists) > 1):
        raise NeedsWholeModel(f"{name} is converted by {' and '.join(kinds)}")
    pieces = []
    offset = 0
    axis = operations[-1].dim
    if not is_stacked:
        lists = [[key] for keys in lists for key in keys]
    for keys in lists:
        for number, key in enumerate(keys):
            region = [slice(0, size) for size in shapes[key]]
            if is_stacked:
                region.insert(0, slice(number, number + 1))
            region[axis] = slice(offset + region[axis].start, offset + region[axis].stop)
            pieces.append(Piece(key, tuple(region)))
        offset = pieces[-1].region[axis].stop
    return pieces


def _require_cover(name: str, shape: Sequence[int], pieces: Sequence[Piece]) -> None:
    ends = [max(span.stop for span in axis) for axis in zip(*(piece.region for piece in pieces), strict=False)]
    count = sum(math.prod(span.stop - span.start for span in piece.region) for piece in pieces)
    if ends != list(shape) or count != math.prod(shape):
        raise NeedsWholeModel(f"the checkpoint's {pieces[0].key} does not fit {name}, of the shape {tuple(shape)}")
