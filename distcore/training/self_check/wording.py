"""Ranks and parameters, as a message lists them."""

from __future__ import annotations

from collections.abc import Sequence

_LISTED_RANKS = 8


def describe_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_LISTED_RANKS]))
    if len(ranks) > _LISTED_RANKS:
        return f"ranks {listed} and {len(ranks) - _LISTED_RANKS} more"
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def describe_names(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
