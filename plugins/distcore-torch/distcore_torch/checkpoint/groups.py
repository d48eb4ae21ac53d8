"""Match an optimizer's parameter groups to those of a checkpoint, whose script may have ordered them differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import distcore

#: The attributes of torch's schedulers that have one entry for each group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def match_by_members(current: Sequence[set[str]], saved: Sequence[set[str]]) -> list[int]:
    """For each of this optimizer's groups, return the index of the saved group that has its parameters."""
    unmatched = list(range(len(saved)))
    order = []
    for names in current:
        sharing = [index for index in unmatched if saved[index] & names]
        others = set().union(*current) - names
        foreign = [name for index in sharing for name in sorted(saved[index] & others)]
        if foreign or len(sharing) > 1:
            name = foreign[0] if foreign else min(saved[sharing[1]] & names)
            raise distcore.DistcoreError(
                f"its optimizer groups {name} with other parameters than this one does; build the same groups"
            )
        order.append(sharing[0] if sharing else -1)
        unmatched = [index for index in unmatched if index not in sharing]
    return [index if index >= 0 else unmatched.pop(0) for index in order]


def match_by_settings(current: Sequence[Mapping[str, object]], saved: Sequence[Mapping[str, object]]) -> list[int]:
    """Version 1 did not store the groups' members, so the groups are matched by their initial settings."""

    def initial(groups: Sequence[Mapping[str, object]]) -> list[str]:
        return [repr((group.get("initial_lr", group.get("lr")), group.get("weight_decay"))) for group in groups]

    here = initial(current)
    there = initial(saved)
    if sorted(here) != sorted(there):
        return list(range(len(current)))
    unmatched = list(range(len(there)))
    return [unmatched.pop([there[index] for index in unmatched].index(initial_settings)) for initial_settings in here]


def reorder_scheduler_state(state: Any, order: Sequence[int]) -> Any:
    """A scheduler's state for groups that come in another ``order`` than they were saved in."""
    if not isinstance(state, dict) or list(order) == sorted(order):
        return state
    state = dict(state)
    for key in _PER_GROUP:
        if isinstance(state.get(key), list) and len(state[key]) == len(order):
            state[key] = [state[key][index] for index in order]
    if "_schedulers" in state:
        state["_schedulers"] = [reorder_scheduler_state(inner, order) for inner in state["_schedulers"]]
    return state
