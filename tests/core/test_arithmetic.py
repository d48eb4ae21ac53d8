import copy
import itertools
import math
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.api import examine
from distcore.config.batch import solve_batch
from distcore.plan.layout import Layout

AXES = ("replicate", "shard", "pipeline", "context", "model")
DEGREES = ("data_parallel", "model_parallel", "pipeline_stage", "context_parallel", "expert_parallel", "shard_size")
small = st.integers(1, 4)


def plan(config):
    return examine([config], {}).require_plan()


def only_finding(config):
    (finding,) = distcore.check(config)
    return finding


@pytest.mark.parametrize("key", [*DEGREES, "micro_batch_num"])
@pytest.mark.parametrize("value", [True, 0, -1, 1.5, "two", "", [2], float("nan"), 10**30])
def test_a_degree_is_a_positive_integer(key, value):
    with pytest.raises(distcore.ConfigError) as caught:
        distcore.ParallelConfig(**{key: value})
    assert isinstance(caught.value, ValueError)
    assert [finding.key for finding in caught.value.findings] == [f"parallel.{key}"]


def test_other_spellings_are_the_same_setting():
    aliased = distcore.ParallelConfig(tensor_parallel="2", pipeline_parallel=4.0, optimizer_shard=True)
    assert aliased == distcore.ParallelConfig(model_parallel=2, pipeline_stage=4, zero_stage=1, micro_batch_num=4)
    assert aliased.replace(tensor_parallel=8).model_parallel == 8


@pytest.mark.parametrize(
    "keys",
    [
        {"tensor_parallel": 2, "model_parallel": 4},
        {"optimizer_shard": False, "zero_stage": 2},
        {"optimizer_shard": True, "zero_stage": 0},
        {"pipeline_stage": 4, "micro_batch_num": 3},
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys):
    with pytest.raises(distcore.ConfigError):
        distcore.ParallelConfig(**keys)


def test_values_are_frozen_and_survive_pickling():
    resolved = plan({"parallel": {"model_parallel": 2}, "env": {"A": "1"}})
    for value in (resolved, resolved.config, resolved.parallel, distcore.get_environment()):
        assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value
        assert hash(copy.deepcopy(value)) == hash(value)
        with pytest.raises(AttributeError):
            value.world_size = 3
    with pytest.raises(TypeError):
        resolved.env["A"] = "2"


@given(order=st.permutations(AXES), shape=st.tuples(*[st.integers(1, 3)] * 5))
def test_each_axis_partitions_the_ranks(order, shape):
    layout = Layout(axes=tuple(order), shape=shape)
    grid = [dict(zip(order, cell, strict=True)) for cell in itertools.product(*map(range, shape))]
    assert [{axis: layout.coordinates(rank)[axis] for axis in AXES} for rank in range(len(grid))] == grid
    for axis in (*AXES, "data"):
        groups = layout.groups(axis)
        fixed = set(AXES) - ({"replicate", "shard"} if axis == "data" else {axis})
        assert sorted(rank for group in groups for rank in group) == list(range(math.prod(shape)))
        for group in groups:
            assert [layout.coordinates(rank)[axis] for rank in group] == list(range(layout.size(axis)))
            assert all(grid[rank][other] == grid[group[0]][other] for rank in group for other in fixed)


def test_the_backend_gives_the_rank_order(toy):
    config = {"parallel": {"data_parallel": 2, "pipeline_stage": 2}}
    assert plan(config).layout.groups("pipeline") == [[0, 2], [1, 3]]
    assert examine([config], {"backend": "toy"}).plan.layout.groups("pipeline") == [[0, 1], [2, 3]]


@given(micro=small, passes=small, accumulation=small, data=small, missing=st.integers(0, 3))
def test_one_missing_batch_term_is_solved(micro, passes, accumulation, data, missing):
    whole = {"global_size": micro * passes * accumulation * data, "micro_size": micro, "accumulation": accumulation}
    terms = {key: value for index, (key, value) in enumerate(whole.items()) if index != missing}
    assert solve_batch(distcore.BatchConfig(**terms), passes, data) == (distcore.BatchConfig(**whole), [])


@given(total=st.integers(1, 300), micro=st.none() | small, accumulation=st.none() | small, ranks=st.integers(1, 9))
def test_every_batch_fix_that_a_hint_suggests_works(total, micro, accumulation, ranks):
    batch = {"global_size": total, "micro_size": micro, "accumulation": accumulation}
    step = (micro or 1) * (accumulation or 1) * ranks
    findings = distcore.check({"batch": batch, "resources": {"procs_per_node": ranks}})
    assert (not findings) == (total == step if micro and accumulation else total % step == 0)
    for finding in findings:
        fixes = [
            (key, n) for key, ns in re.findall(r"(\w+) to (\d+(?: or \d+)?)", finding.hint) for n in ns.split(" or ")
        ]
        assert fixes
        for key, value in fixes:
            assert distcore.check({"batch": batch | {key: value}, "resources": {"procs_per_node": ranks}}) == []


@given(ranks=st.integers(1, 40), model=small, pipeline=st.integers(1, 2), data=st.just("auto") | small)
def test_every_world_size_that_a_hint_suggests_works(ranks, model, pipeline, data):
    parallel = {"data_parallel": data, "model_parallel": model, "pipeline_stage": pipeline}
    findings = distcore.check({"parallel": parallel, "resources": {"procs_per_node": ranks}})
    assert (not findings) == (ranks % (model * pipeline) == 0 if data == "auto" else ranks == data * model * pipeline)
    for finding in findings:
        for world in re.match(r"use (.*) ranks", finding.hint)[1].split(" or "):
            assert distcore.check({"parallel": parallel, "resources": {"procs_per_node": world}}) == []


def test_a_batch_error_prints_the_equation_and_the_nearest_sizes():
    finding = only_finding({"batch": {"global_size": 256, "micro_size": 2}, "resources": {"procs_per_node": 7}})
    assert "micro_size (2) x micro_batch_num (1) x accumulation (?) x data_parallel (7)" in finding.message
    assert finding.hint == "set global_size to 252 or 266"


@pytest.mark.parametrize(
    ("batch", "solved"),
    [
        ({}, (None, None, 1)),
        ({"global_size": 8}, (8, 4, 1)),
        ({"micro_size": 3}, (6, 3, 1)),
        ({"accumulation": 4}, (None, None, 4)),
    ],
)
def test_with_several_terms_missing_accumulation_is_one(batch, solved):
    resolved = plan({"batch": batch, "parallel": {"data_parallel": 2}}).batch
    assert (resolved.global_size, resolved.micro_size, resolved.accumulation) == solved


@pytest.mark.parametrize(
    ("config", "world", "source"),
    [
        ({"resources": {"nodes": 2, "procs_per_node": 4}}, 8, "resources"),
        ({"parallel": {"data_parallel": 3, "model_parallel": 2}}, 6, "degrees"),
        ({"parallel": {"data_parallel": 4}, "resources": {"nodes": 2}}, 4, "degrees"),
        ({"batch": {"global_size": 64, "micro_size": 4, "accumulation": 2}}, 8, "batch"),
        ({"parallel": {"model_parallel": 2, "expert_parallel": 3}}, 6, "smallest"),
        (
            {"parallel": {"zero_stage": 3, "shard_size": 4}, "batch": {"global_size": 256, "micro_size": 2}},
            4,
            "smallest",
        ),
        ({}, 1, "smallest"),
    ],
)
def test_where_the_world_comes_from(config, world, source):
    assert plan(config).world_size == world
    assert plan(config).world_source == source


@pytest.mark.parametrize(
    ("parallel", "key", "hint"),
    [
        ({"zero_stage": 3, "shard_size": 4}, "shard_size", "set shard_size to 3 or 6"),
        ({"expert_parallel": 4}, "expert_parallel", "set expert_parallel to 3 or 6"),
        ({"shard_size": 2}, "shard_size", "set zero_stage, or remove it"),
    ],
)
def test_groups_must_divide(parallel, key, hint):
    finding = only_finding({"parallel": parallel, "resources": {"procs_per_node": 6}})
    assert finding.severity == "error"
    assert finding.key == f"parallel.{key}"
    assert finding.hint == hint


def test_sharding_takes_all_of_data_parallel_by_default():
    assert plan({"parallel": {"data_parallel": 4, "zero_stage": 2}}).layout.groups("shard") == [[0, 1, 2, 3]]
    assert plan({"parallel": {"data_parallel": 4}}).parallel.shard_size == 1


def test_slow_layouts_are_warnings():
    across = {"parallel": {"model_parallel": 8}, "resources": {"nodes": 2, "procs_per_node": 4}}
    assert only_finding(across).severity == "warning"
    assert only_finding(across).code == "tensor-parallel-across-nodes"
    assert distcore.check(across | {"parallel": {"model_parallel": 4}}) == []
    assert only_finding({"parallel": {"pipeline_stage": 8}}).code == "pipeline-bubble"
    assert distcore.check({"parallel": {"pipeline_stage": 8, "micro_batch_num": 14}}) == []


def test_the_world_has_a_limit():
    assert distcore.check({"parallel": {"data_parallel": 1_048_576}}) == []
    assert only_finding({"parallel": {"data_parallel": 1_048_577}}).code == "world-too-large"
