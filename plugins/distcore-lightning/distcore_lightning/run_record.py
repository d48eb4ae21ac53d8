"""What distcore adds to Lightning's checkpoints, to notice that a resumed job differs from the one that saved."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

import distcore

KEY = "distcore"
_VERSION = 1


class Bookmark(TypedDict):
    """One rank's place in one loader."""

    #: The batches read since the loader was last begun. Where an epoch has several loaders, a short one cycles.
    offset: int
    checksum: int
    #: The generators' states at the moments when the loader may have drawn its order.
    generators: list[dict[str, str]]
    #: The result of the loader's own ``state_dict()``, if it has one.
    state: Any


class RankPosition(TypedDict):
    """Where one rank was at the last update."""

    generators: dict[str, str]
    loaders: list[Bookmark | None]


class _OptionalPosition(TypedDict, total=False):
    #: The first thing that still had to follow the last update. Those schedulers wait for a metric.
    still_due: Literal["validation", "schedulers"]


class Position(_OptionalPosition):
    """Where a Trainer was in its data."""

    #: How many of the epoch's batches each rank had trained on at the last update.
    batches: int
    is_data_exhausted: bool
    #: The metrics that a ``ReduceLROnPlateau`` follows.
    metrics: dict[str, float]
    world_size: int
    model_parallel: int
    #: By global rank. After an exception there is only the rank that saved.
    ranks: dict[int, RankPosition]


class _OptionalKeys(TypedDict, total=False):
    #: Absent under Fabric, before training has begun, and in the checkpoints of distcore 0.1.
    position: Position


class RunRecord(_OptionalKeys):
    """The job that saved a checkpoint, in plain values that ``torch.load(weights_only=True)`` can read."""

    version: int
    #: None if neither the config nor the data loader has a batch size.
    micro_size: int | None
    accumulation: int
    data_ranks: int
    #: For each optimizer, the names of the parameters in each of its groups.
    groups: dict[str, list[list[str]]]


def make(micro_size: int | None, accumulation: int, data_ranks: int, groups: dict[str, list[list[str]]]) -> RunRecord:
    return RunRecord(
        version=_VERSION, micro_size=micro_size, accumulation=accumulation, data_ranks=data_ranks, groups=groups
    )


def read(checkpoint: Mapping[str, Any]) -> RunRecord | None:
    """The record in a checkpoint, or None if it has none of a version that is known here."""
    record: RunRecord | None = checkpoint.get(KEY)
    return record if isinstance(record, dict) and record.get("version") == _VERSION else None


def require_all_groups(saved: RunRecord, current: RunRecord) -> None:
    """A sharded checkpoint would load silently into an optimizer that lacks a group, and lose its state."""
    for key in sorted(saved["groups"].keys() & current["groups"].keys()):
        before = len(saved["groups"][key])
        now = len(current["groups"][key])
        if before > now:
            raise distcore.DistcoreError(
                f"the optimizer that saved this checkpoint had {before} groups, and this one has {now}; "
                "when resuming, add the same groups where the optimizer is made"
            )


def require_same_parameter_order(saved: RunRecord, current: RunRecord, is_state_by_name: bool) -> None:
    """Optimizers and schedulers restore their state by position, so a parameter that has moved would get another's."""
    for key in sorted(saved["groups"].keys() & current["groups"].keys()):
        before = _positions(saved["groups"][key], is_state_by_name)
        now = _positions(current["groups"][key], is_state_by_name)
        moved = [name for name in now if name and before.get(name, now[name]) != now[name]]
        if moved:
            raise distcore.DistcoreError(
                f"{moved[0]} was in {before[moved[0]]} of the optimizer that saved this checkpoint, and is now in "
                f"{now[moved[0]]}, so it would get another parameter's learning rate or state; "
                "make the optimizer's groups in the same order as before"
            )


def _positions(groups: list[list[str]], is_state_by_name: bool) -> dict[str, str]:
    return {
        name: f"group {number}" if is_state_by_name else f"place {place} of group {number}"
        for number, names in enumerate(groups)
        for place, name in enumerate(names)
    }


def warn_of_another_global_batch(saved: RunRecord, current: RunRecord, is_main: bool) -> None:
    before = saved["accumulation"] * saved["data_ranks"]
    now = current["accumulation"] * current["data_ranks"]
    unit = "micro-batches"
    if saved["micro_size"] and current["micro_size"]:
        before = before * saved["micro_size"]
        now = now * current["micro_size"]
        unit = "samples"
    if before != now and is_main:
        message = f"the checkpoint was trained with global batches of {before} {unit}, and this job's have {now}"
        hint = "set batch.global_size to keep the size on any number of ranks"
        warnings.warn(f"{message}; {hint}", distcore.DistcoreWarning, stacklevel=2)
