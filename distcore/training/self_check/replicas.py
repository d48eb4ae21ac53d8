"""Check that the ranks that should hold the same weights do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from distcore.errors import DistcoreError
from distcore.training.self_check import summaries
from distcore.training.self_check.summaries import Summary
from distcore.training.self_check.wording import describe_names, describe_ranks
from distcore.training.workers import Workers

#: This rank's summaries: by the label of ``Backend.weight_parts``, and then by the parameter's name.
Weights = dict[str, dict[str, Summary]]

#: How far two copies may be apart, as a share of how far they have moved. Copies that are given one gradient differ
#: only where unlike machines round differently. The ranks that split a model each compute their own, in any order.
_SHARE_OF_ONE_GRADIENT = 1e-4
_SHARE_OF_OWN_GRADIENTS = 5e-2


def checksums(weights: Weights) -> dict[str, int]:
    return {label: summaries.checksum(sorted(named.items())) for label, named in weights.items()}


def require_same(
    workers: Workers, by_rank: Sequence[Mapping[str, int]], weights: Weights, initial: Weights, steps: int
) -> None:
    """Raise on every rank unless the copies agree. It is a collective only where some checksums differ.

    Args:
        workers: The job's workers.
        by_rank: Each rank's ``checksums``.
        weights: This rank's summaries.
        initial: Its summaries when the copies were last known to be equal.
        steps: The steps so far.
    """
    factions = _factions(by_rank)
    if not factions:
        return
    own_rank = workers.environment.global_rank
    # One rank speaks for all that have the same checksum.
    own = {
        label: {name: (now, initial.get(label, {}).get(name, now)) for name, now in weights[label].items()}
        for label, groups in factions.items()
        if any(ranks[0] == own_rank for ranks in groups)
    }
    details = workers.all_gather(own)
    roundings = 4 + math.sqrt(steps)
    for label, (first, *others) in factions.items():
        reference = details[first[0]][label]
        for other in others:
            share = _SHARE_OF_ONE_GRADIENT if _get_one_gradient(workers, first, other) else _SHARE_OF_OWN_GRADIENTS
            compared = details[other[0]][label]
            names = [
                name
                for name, (now, start) in reference.items()
                if name in compared
                and not summaries.are_close(now, compared[name][0], roundings, share * math.dist(now, start))
            ]
            # A parameter is listed only while it is trainable.
            names += sorted(reference.keys() ^ compared.keys())
            if names:
                raise DistcoreError(
                    f"after step {steps}, {describe_names(names)} on {describe_ranks(other)} differs from "
                    f"{describe_ranks(first)}, which should hold the same values; edit, freeze or load weights on "
                    "every rank alike, and seed an optimizer's random numbers alike. If the script does, the "
                    "framework has not kept its ranks in step: use a version of it that distcore supports"
                )


def _factions(by_rank: Sequence[Mapping[str, int]]) -> dict[str, list[list[int]]]:
    """For each label on which the ranks disagree, those that agree with each other."""
    holders: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(by_rank):
        for label, checksum in own.items():
            holders[label][checksum].append(rank)
    return {label: list(groups.values()) for label, groups in holders.items() if len(groups) > 1}


def _get_one_gradient(workers: Workers, first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether some rank of each has the same place in its tensor-parallel group."""
    places = {rank: place for ranks in workers.plan.layout.groups("model") for place, rank in enumerate(ranks)}
    return not {places[rank] for rank in first}.isdisjoint(places[rank] for rank in second)
