"""Ranks whose passes differ get plain PyTorch's weights or an error, for one or two host exchanges in a step."""

import pytest
from zero_layouts import layout

pytestmark = pytest.mark.framework

#: Buckets so small that every layer fills one, as in a large model.
SMALL = {"reduce_bucket_size": 100}
STAGES = (0, 1, 2, 3)
SIZES = {
    "small": {"depth": 2, "accumulation": 1},
    "large": {"depth": 12, "accumulation": 4, "model_calls": 2},
}
ROUTES = {
    "stage 2": {"config": layout(2, **SMALL), "differs_by_rank": True},
    "stage 2, one bucket": {"config": layout(2), "differs_by_rank": True},
    "stage 2, overlapping": {"config": layout(2, overlap_comm=True, **SMALL), "differs_by_rank": True},
    "stage 2, not contiguous": {"config": layout(2, contiguous_gradients=False, **SMALL), "differs_by_rank": True},
    "stage 2, cpu": {"config": layout(2, "cpu", **SMALL), "differs_by_rank": True},
    "stage 3": {"config": layout(3, **SMALL), "differs_by_rank": False},
    "stage 3, cpu": {"config": layout(3, "cpu", **SMALL), "differs_by_rank": False},
    "stage 3, a leaf": {
        "config": layout(3, leaf_module={"classes": ["agreement.Routed"]}, **SMALL),
        "differs_by_rank": True,
    },
}
VARIANTS = {"plain": {}, "re-entrant": {"is_reentrant": True}, "own engine": {"is_own_engine": True}}


@pytest.fixture(scope="module")
def results(launch):
    cases = {"metric": ["with_a_metric", {"config": layout(3)}]}
    cases["alone"] = ["one_rank_looks_alone", {"config": layout(3, stage3_param_persistence_threshold=1000)}]
    for stage in STAGES:
        for size, keywords in SIZES.items():
            cases[f"exchanges {stage}, {size}"] = ["exchanges", {"config": layout(stage, **SMALL), **keywords}]
    for name, keywords in ROUTES.items():
        for variant, more in VARIANTS.items():
            cases[f"{name}, {variant}"] = ["random_routes", keywords | more]
    return launch(2, cases)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stage", STAGES)
def test_a_steps_exchanges_do_not_grow_with_the_model_or_the_accumulation(results, stage, size):
    """With sharded weights and several passes, the ranks first compare their numbers of micro-batches."""
    count = 2 if stage == 3 and SIZES[size]["accumulation"] > 1 else 1
    for rank in results[f"exchanges {stage}, {size}"]:
        assert rank == {"steady": count, "after an evaluation": count}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ROUTES)
def test_layers_may_be_left_out_repeated_and_reordered_in_every_pass(results, name, variant):
    assert results[f"{name}, {variant}"][0] < 1e-6


def test_stage_3_trains_a_model_that_holds_a_metric(results):
    assert set(results["metric"]) == {3.0}


def test_one_rank_may_call_a_model_that_stage_3_keeps_whole(results):
    assert results["alone"][0] < 1e-6


def test_a_rank_that_skips_a_module_at_stage_3_names_it_and_ends_the_job(launch):
    failed = launch(2, {"skip": ["one_rank_skips_a_layer", {"config": layout(3)}]}, code=1)
    assert "rank 0 reached layers.1 where rank 1 reached layers.2" in failed.stderr
