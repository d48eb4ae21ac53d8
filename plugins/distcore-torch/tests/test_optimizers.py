"""Any optimizer trains as it does in one plain process, or is refused by name before the first step."""

import re

import pytest

pytestmark = pytest.mark.framework

WHOLE_PARAMETERS = ["ddp", "zero1", "pipeline"]
SHARDS = ["fsdp", "tensor"]


@pytest.fixture(scope="module")
def cases(launch):
    return launch("optimizers.py", 2)


@pytest.mark.parametrize("layout", WHOLE_PARAMETERS + SHARDS)
@pytest.mark.parametrize("optimizer", ["two", "layer-wise", "wrapped"])
def test_optimizers_that_suit_every_layout(cases, optimizer, layout):
    assert cases[f"{optimizer}, {layout}"][0]["distance"] < 1e-6


@pytest.mark.parametrize("layout", WHOLE_PARAMETERS)
@pytest.mark.parametrize("optimizer", ["muon", "adafactor"])
def test_a_rule_over_one_tensor_needs_that_tensor_whole(cases, optimizer, layout):
    assert cases[f"{optimizer}, {layout}"][0]["distance"] < 1e-6


@pytest.mark.parametrize("layout", SHARDS)
def test_muon_on_shards_differs_only_by_its_own_rounding(cases, layout):
    assert cases[f"muon, {layout}"][0]["distance"] < 0.01


def test_a_rule_over_all_parameters_trains_under_ddp(cases):
    assert cases["prodigy, ddp"][0]["distance"] < 1e-6


@pytest.mark.parametrize("layout", ["zero1", "pipeline", *SHARDS])
def test_a_rule_over_all_parameters_is_refused_elsewhere_even_in_its_warm_up(cases, layout):
    for rank in cases[f"prodigy, {layout}"]:
        assert re.search("Prodigy (makes another update|fails)", rank["refusal"])  # it fails on older DTensors
        assert "parallel.zero_stage 0, and no" in rank["refusal"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("adafactor, fsdp", ["Adafactor fails", "zero_stage 0 or 1"]),
        ("closure", ["LBFGS.step() needs closure"]),
        ("forgotten", ["ExponentialLR, but not the AdamW"]),
    ],
)
def test_what_cannot_be_stepped_is_named_on_every_rank(cases, case, words):
    for rank in cases[case]:
        assert [phrase for phrase in words if phrase not in rank["refusal"]] == []


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        ("SlowToAdapt", "makes another update"),
        ("Sharing", "cannot make its own broadcast()"),
        ("Counting", "cannot be saved"),
        ("ForOneModel", "may make another update, and cannot be tried"),
    ],
)
def test_a_fault_that_the_first_updates_would_not_show_is_refused_before_them(cases, optimizer, reason):
    assert cases[f"{optimizer}, ddp"][0]["distance"] < 1e-6
    for rank in cases[f"{optimizer}, zero1"]:
        assert f"{optimizer} {reason}" in rank["refusal"]


def test_a_variable_allows_an_optimizer_that_cannot_be_tried(cases):
    assert "DISTCORE_ALLOW_UNTRIED_OPTIMIZER=1" in cases["ForOneModel, zero1"][0]["refusal"]
    assert cases["untried"][0]["distance"] < 1e-6


def test_muon_on_one_row_trains_or_names_the_matrix(cases):
    """Which it is depends on the version of torch's DTensor."""
    for rank in cases["one row"]:
        if "refusal" in rank:
            assert re.search(r"Muon fails .* 4.weight of shape \[1, 8\]", rank["refusal"])
        else:
            assert rank["distance"] < 0.01


def test_only_element_wise_rules_take_flat_slices(cases):
    for rank in cases["flat"]:
        refused = {name for name, refusal in rank.items() if refusal}
        assert refused == {"adafactor", "muon", "prodigy", "layer-wise", "projecting", "waiting", "counting"}


def test_a_trial_leaves_no_trace(cases):
    assert cases["traces"][0] == {"calls": 0, "states": 0, "rate": 0, "weights": 0, "random numbers": 0}


@pytest.mark.parametrize("layouts", ["zero1 to fsdp", "tensor to pipeline"])
def test_several_optimizers_and_their_schedulers_resume_in_another_layout(cases, layouts):
    assert cases[f"resumed, {layouts}"][0] < 1e-6


def test_fused_optimizers_and_their_schedulers_all_skip_a_step(cases):
    assert cases["fused"][0] < 1e-6


@pytest.mark.parametrize("stage", range(4))
def test_a_schedule_free_optimizer_swaps_its_weights_on_every_rank(cases, stage):
    for rank in cases[f"eval, {stage}"]:
        assert rank["distance"] < 1e-6
        assert rank["output_error"] < 1e-6
