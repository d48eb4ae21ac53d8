"""Reuse meshes and process groups for as long as the default group lasts. Importing this imports torch.

Each group holds threads and sockets, or a communicator. A strategy that runs inside a longer-lived default group cannot
destroy its own groups: DTensor's caches go on referring to the first of two equal meshes, and torch names some new
groups after the number that exist. So equal strategies share their groups, which are destroyed with the default group.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")
_MADE: dict[tuple[dist.ProcessGroup | None, Hashable], object] = {}


def get(key: Hashable, make: Callable[[], T]) -> T:
    """Return what ``make`` returned for an equal key under this default group, or else call it. It is a collective."""
    default = dist.group.WORLD
    if any(owner is not default for owner, _ in _MADE):  # the script has destroyed the earlier default group
        clear()
    if (default, key) not in _MADE:
        _MADE[default, key] = make()
    return cast("T", _MADE[default, key])


def clear() -> None:
    _MADE.clear()
