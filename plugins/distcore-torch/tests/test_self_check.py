"""The Engine's check stops a job that has gone wrong before a save keeps the result, and lets any other be."""

import pytest

pytestmark = pytest.mark.framework

LAYOUTS = ["ddp", "zero1", "fsdp", "tensor", "pipeline"]


@pytest.fixture(scope="module")
def cases(launch):
    return launch("self_check.py", 2)


@pytest.mark.parametrize("case", ["no broadcast", "no average", "no sum of tied gradients"])
def test_a_broken_patch_is_caught_in_the_first_step(cases, case):
    for rank in cases[case]:
        assert rank["error"].startswith("after step 1, embed.weight")
        assert "on rank 1 differs from rank 0" in rank["error"]
        assert not rank["is_saved"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_updates_that_reach_no_weight_are_caught(cases, layout):
    holders = "rank 0" if layout == "zero1" else "ranks 0, 1"
    for rank in cases[f"no update, {layout}"]:
        assert rank["error"].startswith("embed.weight")
        assert f"has not moved on {holders} in the 3 updates up to step 3" in rank["error"]


def test_an_optimizer_with_statistics_is_given_longer(cases):
    for rank in cases["only gathers statistics"]:
        assert "has not moved on ranks 0, 1 in the 16 updates up to step 16" in rank["error"]


def test_updates_that_stop_later_are_caught_after_the_next_save(cases):
    for rank in cases["stops updating"]:
        assert "in the 3 updates up to step 9" in rank["error"]


@pytest.mark.parametrize("layout", ["ddp", "tensor"])
def test_an_edit_on_one_rank_is_not_saved(cases, layout):
    for rank in cases[f"edit, {layout}"]:
        assert rank["error"].startswith("after step 5, blocks.1.norm.bias on rank 1 differs from rank 0")
        assert not rank["is_saved"]


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
@pytest.mark.parametrize(("after", "steps_made"), [(0, 0), (5, 6)])
def test_ranks_that_split_a_model_must_get_one_batch(cases, layout, after, steps_made):
    for rank in cases[f"other inputs after {after}, {layout}"]:
        assert f"ranks 0 and 1 split one model, but were given different batches in step {after + 1}" in rank["error"]
        assert rank["steps"] == steps_made
        assert not rank["is_saved"]


def test_a_parameter_in_no_optimizer_is_named_once(cases):
    main = cases["left out"][0]
    (warning,) = main["warnings"]
    assert warning.startswith("embed.weight gets a gradient, but is in no optimizer")
    assert main["is_saved"]


@pytest.mark.parametrize(
    "case",
    [
        *("warm-up", "rounded away", "waits by itself", "gathers statistics first", "no gradient", "skipped"),
        *("edited inputs", "buffers and frozen", "turned off"),
    ],
)
def test_a_sound_job_is_let_be(cases, case):
    for rank in cases[case]:
        assert rank["error"] is None
        assert rank["is_saved"]
        assert [warning for warning in rank["warnings"] if "was skipped" not in warning] == []


def test_only_the_first_steps_read_any_tensor(cases):
    for steps_that_read in cases["reads"]:
        assert steps_that_read == [1, 3]


@pytest.mark.parametrize("case", ["ddp", "fsdp", "pipeline", "fused", "by hand"])
def test_a_skipped_step_leaves_buffers_as_they_were(cases, case):
    for rank in cases[f"buffers, {case}"]:
        assert rank["first"] == rank["later"] == []
    last_rank = cases[f"buffers, {case}"][-1]
    assert last_rank["applied"] == ["2.num_batches_tracked", "2.running_mean", "2.running_var", "3.bank", "3.peak"]
