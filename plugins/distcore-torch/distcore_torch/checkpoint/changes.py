"""Carry what a script has changed since a save, such as a learning rate, into the state that is loaded.

A saved value may differ from the script's because the script was edited, or because training has moved it. So a save
also holds the values that its own script began with.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import distcore

#: How an optimizer computes its update, which suits this job's device and layout whatever the saving job's were.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
#: What torch's schedulers put into a group, and compute every rate from.
_SCHEDULED = ("initial_lr", "max_lr", "min_lr")


def snapshot(value: object) -> Any:
    """A copy as plain data that can be compared. Anything else, such as a function, becomes None."""
    if isinstance(value, Mapping):
        return {key: snapshot(inner) for key, inner in value.items() if isinstance(key, str | int | float)}
    if isinstance(value, list | tuple):
        return [snapshot(inner) for inner in value]
    if isinstance(value, torch.Tensor) and (value.is_meta or type(value) is not torch.Tensor):
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if type(value) in (bool, int, float, str) else None


def merge_group(
    saved: Mapping[str, Any],
    saved_start: Mapping[str, Any],
    current: Mapping[str, Any],
    start: Mapping[str, Any],
    can_apply: bool,
) -> dict[str, Any]:
    """A group's saved settings, with those that the script has changed. Refuses a change to one that has moved."""
    merged = {key: value for key, value in saved.items() if key not in _IMPLEMENTATION}
    for key in _changed(saved_start, start):
        if key == "lr" and "initial_lr" in start:
            continue  # a scheduler has already set it, from initial_lr and perhaps a warm-up of another length
        if not can_apply or key in _SCHEDULED or snapshot(saved.get(key)) != saved_start[key]:
            raise distcore.DistcoreError(
                f"its run began with {key.removeprefix('initial_')}={saved_start[key]}, and this script has "
                f"{start[key]}, which cannot be applied to a schedule or a state that is under way; set it back and "
                "change it after load(), or pass only='model' to start a new run from the weights"
            )
        merged[key] = current[key]
    return merged


def _changed(saved_start: Mapping[str, Any], start: Mapping[str, Any]) -> list[str]:
    shared = [key for key in start if key in saved_start and key not in _IMPLEMENTATION]
    return [key for key in shared if start[key] != saved_start[key]]


def unexplained(saved: Mapping[str, Any], start: Mapping[str, Any]) -> list[str]:
    """For a save that lacks its script's values: the settings that may have been changed, or moved by training."""
    moved = ("lr", "momentum", "betas") if "max_momentum" in start else ("lr",)
    return [key for key in _changed(snapshot(saved), start) if key not in moved or "initial_lr" not in start]


def merge_scheduler(saved: Any, saved_start: Any, current: Any, start: Any) -> Any:
    """A scheduler's saved state, with the constants that the script has changed, such as ``gamma`` or ``T_max``."""
    if start == saved_start:
        return saved
    if snapshot(saved) == saved_start:
        return current
    values = (saved, saved_start, current, start)
    if all(isinstance(value, dict) for value in values):
        shared = [key for key in saved if all(key in value for value in values)]
        return saved | {key: merge_scheduler(*(value[key] for value in values)) for key in shared}
    if all(isinstance(value, list) and len(value) == len(saved) for value in values):
        return [merge_scheduler(*items) for items in zip(*values, strict=True)]
    return saved  # it moves in training, as the last rate does
