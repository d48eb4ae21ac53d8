"""A loss means what the script meant, however its batch is split."""

import pytest

pytestmark = pytest.mark.framework


@pytest.fixture(scope="module")
def cases(launch):
    return launch("means.py", 2)


@pytest.mark.parametrize(
    "name",
    [
        "padded",
        "padded, fsdp",
        "padded, pipeline",
        "padded, by hand",
        "class weights",
        "smoothed",
        "masked",
        "two heads",
        "with a penalty",
        "one sample at a time",
        "sum over the samples",
        "sum of a mean",
        "sum of fractions",
        "selected",
        "two sums, one count",
        "sum",
        "reduction",
        "fused sum",
        "sum in a loop",
        "sum over a constant",
        "sum, any split",
        "sum, fsdp",
        "sum, pipeline",
        "sum, tensor",
    ],
)
def test_a_mean_or_a_sum_gives_the_whole_batchs_gradient_and_loss(cases, name):
    for rank in cases[name]:
        assert rank["distance"] < 1e-6
        assert rank["losses"] == pytest.approx(rank["expected"], rel=2e-6)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("accuracy", "engine.log("),
        ("hits", "engine.log("),
        ("accuracy beside an unknown loss", "engine.log("),
        ("metrics", "engine.log("),
        ("two kinds of mean", "return (sum of the losses"),
        ("unknown mean", "return (sum of the losses"),
        ("counted on the host", "return (sum of the losses"),
        ("sum, by hand", "return a mean"),
        ("summed in-batch negatives", "set batch.micro_size"),
        ("a mean and a sum", "return a mean"),
        ("hidden mask", "(sum of the losses"),
    ],
)
def test_a_result_that_cannot_be_weighed_is_refused_before_the_update(cases, name, fix):
    for rank in cases[name]:
        assert fix in rank["message"]
        assert rank["steps"] == 0


@pytest.mark.parametrize(
    "name", ["summed in-batch negatives, fixed", "a mean and a sum, fixed", "hidden mask, fixed", "only in training"]
)
def test_a_loss_that_does_not_depend_on_the_ranks_is_not_refused(cases, name):
    assert cases[name] == [{"message": None, "steps": 1}] * 2


def test_a_sum_is_found_through_its_noise(cases):
    assert cases["noisy sum"] == pytest.approx([1, 1], rel=0.05)


@pytest.mark.parametrize("name", ["padded", "masked", "selected", "with a penalty", "sum over the samples"])
def test_a_mean_that_the_graph_shows_is_not_tried_out(cases, name):
    assert set(cases[f"calls, {name}"][0]) == {1}


def test_a_loss_in_doubt_is_tried_out_only_in_the_first_step(cases):
    first, *later = cases["calls, sum"][0]
    assert first > 1
    assert set(later) == {1}


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_logged_values_are_averaged_over_the_samples_of_all_ranks(cases, layout):
    for rank in cases[f"logged, {layout}"]:
        for report, expected in zip(rank["reports"], rank["expected"], strict=True):
            assert report == pytest.approx(expected, abs=1e-6)
