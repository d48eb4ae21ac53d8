"""The order of the data, its division into micro-batches, and the names under which positions are stored."""

import itertools
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.api import examine
from distcore.training.batching import position
from distcore.training.batching.division import Division
from distcore.training.data.order import Grown, Permutation
from distcore.training.randomness import RandomGenerator, Seeds


def plan_for(ranks, **batch):
    return examine([{"parallel": {"data_parallel": ranks}, "batch": batch}], {}).require_plan()


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 36), st.booleans())
def test_the_ranks_shares_make_up_the_global_batch(ranks, micro_size, passes, samples, is_size_set):
    global_size = ranks * micro_size * passes
    samples = min(samples, global_size)
    sizes = {"micro_size": micro_size} if is_size_set else {"accumulation": passes}
    divisions = [Division(plan_for(ranks, global_size=global_size, **sizes), rank) for rank in range(ranks)]
    shares = [division.share_of(samples) for division in divisions]
    every_size = [size for share in shares for size in share.sizes]

    assert [place for share in shares for place in range(share.start, share.stop)] == list(range(samples))
    assert [share.first + offset for share in shares for offset in range(len(share.sizes))] == [*range(len(every_size))]
    assert max(every_size) <= micro_size
    if is_size_set:
        assert set(every_size[:-1]) <= {micro_size}
    else:
        assert shares[0].has_empty_shares == (samples < ranks)
    for division, share in zip(divisions, shares, strict=True):
        assert division.sizes_in(share.stop - share.start) == share.sizes


@given(st.lists(st.integers(1, 40), min_size=2, max_size=3))
def test_a_grown_epoch_begins_as_it_did_and_has_each_index_once(additions):
    sizes = list(itertools.accumulate(additions))
    order = Grown(sizes, "0/0").take([range(3), range(3, sizes[-1])])
    assert order[: sizes[0]] == Permutation(sizes[0], "0/0").take([range(sizes[0])])
    assert sorted(order) == list(range(sizes[-1]))


def test_the_names_that_checkpoints_store_positions_under_never_change():
    assert position.SHUFFLED.format(size=9, seed=1) == "9 samples shuffled with seed 1"
    assert position.IN_ORDER.format(size=9) == "9 samples in order"
    assert position.SAMPLED.format(size=9, seed=1) == "9 samples from a sampler with seed 1"
    assert position.SPLIT_STREAM.format(size=4) == "one stream in batches of 4"
    seeded = position.WITH_SEED.format(name=position.OWN_STREAM, seed=1)
    assert position.NUMBERED.format(name=seeded, number=2) == "a stream for each data rank, with seed 1 (number 2)"


def test_an_epochs_steps_include_a_short_last_batch():
    batch = plan_for(2, micro_size=4, reseed=False).batch
    assert {samples: batch.steps_for(samples) for samples in (0, 8, 9)} == {0: 0, 8: 1, 9: 2}
    assert not batch.reseed
    with pytest.raises(distcore.ConfigError, match=r"set batch\.global_size"):
        plan_for(2).batch.steps_for(8)


def test_seeding_needs_no_numpy_and_leaves_the_scripts_generator_alone(monkeypatch):
    monkeypatch.delitem(sys.modules, "numpy", raising=False)
    seeds = Seeds(tuple(RandomGenerator.standard().values()), "run")
    before = random.getstate()
    draws = []
    with seeds.remembered():
        for place in (0, 1, 0):
            seeds.start(place)
            draws.append(random.random())
    assert draws[0] == draws[2] != draws[1]
    assert random.getstate() == before
