"""Find the least costly changes to a config with which its job fits, keeping the global batch."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from distcore.errors import ConfigError
from distcore.interfaces.rehearsal import Rehearsal
from distcore.plan.resolved import Plan
from distcore.rehearsal.job import Job, Outcome, Settings

_MOST_SUGGESTIONS = 3
_MOST_REHEARSALS = 12
_CONTEXT_KEY = "parallel.context_parallel"
_EXPERT_KEY = "parallel.expert_parallel"


@dataclass(frozen=True)
class _Choice:
    """One setting of a knob that saves memory. The first choice of each knob leaves it as it is."""

    settings: Settings
    #: A rough rank of what it costs in speed. A halving of the micro-batch costs 1, and recomputation 4.
    cost: float
    #: The smallest fraction of each part of the peak that can remain. A candidate that cannot fit is not rehearsed.
    remaining: dict[str, float]


_UNCHANGED = _Choice({}, 0, {})
#: For each knob, the index of a choice.
_Candidate = tuple[int, ...]


@dataclass(frozen=True)
class Suggestion:
    """Changes that have been rehearsed, and fit."""

    settings: Settings
    peak_bytes: int

    @property
    def flags(self) -> list[str]:
        flags = []
        for key, value in self.settings.items():
            flags += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return flags


def suggest(job: Job, outcome: Outcome, device_bytes: int) -> list[Suggestion]:
    """Rehearse candidates from the cheapest up, leaving out those that add to one that fits."""
    base = outcome.fullest
    kinds = (_smaller_micro_batches, _sharding, _recomputation, _split_experts, _split_context)
    knobs = [[_UNCHANGED, *choices(base)] for choices in kinds]
    candidates = itertools.product(*(range(len(knob)) for knob in knobs))
    too_large: dict[_Candidate, Rehearsal] = {(0,) * len(knobs): base}
    found: dict[_Candidate, Suggestion] = {}
    rehearsals = 0
    for candidate in sorted(candidates, key=partial(_cost, knobs)):
        adds_to_one_that_fits = any(_includes(candidate, other) for other in found)
        if adds_to_one_that_fits or any(_includes(other, candidate) for other in too_large):
            continue
        milder = [other for other in too_large if _includes(candidate, other)]
        if any(_least_needed(knobs, candidate, other, too_large[other]) > device_bytes for other in milder):
            continue
        settings = {key: value for choice in _choices(knobs, candidate) for key, value in choice.settings.items()}
        settings |= _for_fewer_data_ranks(base.plan, settings)
        try:
            job.plan(settings)
            rehearsals += 1
            changed = job.rehearse(settings)
        except ConfigError:
            changed = None
        if changed is not None and _global_batch(changed.fullest) == _global_batch(
            base
        ):  # or the script's batch has changed
            if changed.needed_bytes <= device_bytes:
                found[candidate] = Suggestion(settings, changed.fullest.peak_bytes)
            else:
                too_large[candidate] = changed.fullest
        if len(found) == _MOST_SUGGESTIONS or rehearsals >= (_MOST_REHEARSALS // 2 if found else _MOST_REHEARSALS):
            break
    return list(found.values())


def _global_batch(rehearsal: Rehearsal) -> int | None:
    return None if rehearsal.samples is None else rehearsal.samples * rehearsal.plan.parallel.data_parallel


def _for_fewer_data_ranks(plan: Plan, settings: Settings) -> dict[str, object]:
    """New context ranks are taken from the data ranks, and more accumulation makes up for those."""
    degree = settings.get(_CONTEXT_KEY)
    if not isinstance(degree, int):
        return {}
    accumulation = settings.get("batch.accumulation", plan.batch.accumulation or 1)
    assert isinstance(accumulation, int)
    changes: dict[str, object] = {"batch.accumulation": accumulation * degree // plan.parallel.context_parallel}
    return changes | {key: "auto" for key in ("parallel.data_parallel", "parallel.shard_size") if plan.is_set(key)}


def _choices(knobs: Sequence[Sequence[_Choice]], candidate: _Candidate) -> list[_Choice]:
    return [knob[index] for knob, index in zip(knobs, candidate, strict=True)]


def _cost(knobs: Sequence[Sequence[_Choice]], candidate: _Candidate) -> float:
    return sum(choice.cost for choice in _choices(knobs, candidate))


def _includes(candidate: _Candidate, other: _Candidate) -> bool:
    return all(own >= others for own, others in zip(candidate, other, strict=True))


def _least_needed(
    knobs: Sequence[Sequence[_Choice]], candidate: _Candidate, milder: _Candidate, known: Rehearsal
) -> float:
    """Return a lower bound on the memory that a candidate needs, from the rehearsal of one that changes less."""
    parts: dict[str, float] = dict(known.parts)
    for new, old in zip(_choices(knobs, candidate), _choices(knobs, milder), strict=True):
        if new is old:
            continue
        for name in parts:
            parts[name] *= new.remaining.get(name, 1) / (old.remaining.get(name, 1) or 1)
    return sum(parts.values()) * known.headroom


def _smaller_micro_batches(base: Rehearsal) -> Iterator[_Choice]:
    batch = base.plan.batch
    passes = base.plan.parallel.micro_batch_num
    accumulation = batch.accumulation or 1
    size = base.samples // (accumulation * passes) if base.samples else 0
    size = batch.micro_size or size
    last = 1
    for factor in range(2, size + 1):
        if size % factor == 0 and (factor >= 2 * last or factor == size):
            last = factor
            settings = {"batch.accumulation": accumulation * factor}
            if base.plan.is_set("batch.micro_size"):
                settings = {"batch.micro_size": size // factor, **settings}
            yield _Choice(settings, factor.bit_length() - 1, {"activations": 1 / factor})


def _sharding(base: Rehearsal) -> Iterator[_Choice]:
    """Each stage shards more than the one before, over all of the data ranks; offloading comes last."""
    plan = base.plan
    parallel = base.plan.parallel
    common: dict[str, object] = {"strategy": None} if plan.is_set("strategy") else {}
    common |= {"parallel.shard_size": "auto"} if plan.is_set("parallel.shard_size") else {}
    share = parallel.shard_size / parallel.data_parallel
    cost = 0.0
    for stage, parts in ((1, ["optimizer"]), (3, ["optimizer", "parameters", "gradients"])):
        if parallel.data_parallel > 1 and (stage > parallel.zero_stage or (stage == parallel.zero_stage and share < 1)):
            cost += 1.5
            unsharded = {"optimizer": parallel.zero_stage < 1, "parameters": parallel.zero_stage < 2}
            unsharded["gradients"] = unsharded["parameters"]
            remaining = {part: 1 / parallel.data_parallel if unsharded[part] else share for part in parts}
            remaining["communication"] = 0 if stage == 3 else 1
            yield _Choice({**common, "parallel.zero_stage": stage}, cost, remaining)
    if parallel.offload == "none":
        everything = dict.fromkeys(("optimizer", "parameters", "gradients", "communication"), 0.0)
        yield _Choice({**common, "parallel.zero_stage": 3, "parallel.offload": "cpu"}, 20, everything)


def _recomputation(base: Rehearsal) -> Iterator[_Choice]:
    if base.recompute_keys:
        yield _Choice(base.recompute_keys, 4, {"activations": 0})


def _split_experts(base: Rehearsal) -> Iterator[_Choice]:
    """At most, all of the state is the experts'; and sharding no longer gathers a layer's experts whole."""
    for number, degree in enumerate(base.possible_degrees.get(_EXPERT_KEY, ())):
        share = base.plan.parallel.expert_parallel / degree
        remaining = dict.fromkeys(("optimizer", "parameters", "gradients", "communication"), share)
        yield _Choice({_EXPERT_KEY: degree}, 2 + number / 2, remaining)


def _split_context(base: Rehearsal) -> Iterator[_Choice]:
    for number, degree in enumerate(base.possible_degrees.get(_CONTEXT_KEY, ())):
        share = base.plan.parallel.context_parallel / degree
        yield _Choice({_CONTEXT_KEY: degree}, 5 + number, {"activations": share, "communication": share})
