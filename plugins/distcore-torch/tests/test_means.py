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
    ],
)
def test_a_mean_gives_the_whole_batchs_gradient_and_loss(cases, name):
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
    ],
)
def test_a_result_that_cannot_be_weighed_is_refused_before_the_update(cases, name, fix):
    for rank in cases[name]:
        assert fix in rank["message"]
        assert rank["steps"] == 0


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_logged_values_are_averaged_over_the_samples_of_all_ranks(cases, layout):
    for rank in cases[f"logged, {layout}"]:
        for report, expected in zip(rank["reports"], rank["expected"], strict=True):
            assert report == pytest.approx(expected, abs=1e-6)
