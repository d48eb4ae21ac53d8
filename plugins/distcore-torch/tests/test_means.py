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
        "masked sum",
        "counted on the host",
        "stacked means",
        "a sum times zero",
        "weights that add up to 1",
        "sum of one mean",
        "mean of one padded mean",
        "mean of padded means",
        "a sum for each sample",
        "mean of sums over the samples",
        "mean of sums over time",
        "as many classes as samples",
        "compiled, class weights",
        "compiled, padded",
        "compiled, masked",
        "compiled, two heads",
        "compiled, sum over the samples",
        "compiled, two sums, one count",
        "compiled, losses left whole",
        "compiled, any split",
        "halved",
        "times the inverse",
        "sum over the size",
        "sum, by hand",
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
        ("a mean and a sum", "set batch.micro_size"),
        ("a compiled count", "return (sum of the losses"),
        ("a compiled sum", "set batch.micro_size"),
        ("a compiled reduction", "set batch.micro_size"),
        ("a masked sum over a constant", "set batch.micro_size"),
    ],
)
def test_a_result_that_cannot_be_weighed_is_refused_before_the_update(cases, name, fix):
    for rank in cases[name]:
        assert fix in rank["message"]
        assert rank["steps"] == 0


def test_micro_batches_of_a_set_size_may_have_any_loss(cases):
    for rank in cases["a mean and a sum, fixed"]:
        assert rank == {"message": None, "steps": 1}


@pytest.mark.parametrize("name", ["compiled root", "compiled root of labels", "compiled ratio"])
def test_a_division_in_a_derivative_is_not_taken_for_a_count(cases, name):
    for distance in cases[name]:
        assert distance < 1e-6


@pytest.mark.parametrize("name", ["a count of something else", "equal counts", "compiled limit"])
def test_a_mean_that_resembles_a_sum_is_not_refused(cases, name):
    for rank in cases[name]:
        assert rank == {"message": None, "steps": 1}


@pytest.mark.parametrize("name", ["sum", "sum over a constant", "padded", "compiled"])
def test_the_function_is_called_once_for_each_micro_batch(cases, name):
    two_micro_batches = [2, 2]
    for sizes in cases[f"calls, {name}"]:
        assert sizes == two_micro_batches + two_micro_batches


def test_reading_the_graph_recomputes_nothing(cases):
    forward_and_backward = 2
    assert set(cases["recomputations"]) == {forward_and_backward}


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_logged_values_are_averaged_over_the_samples_of_all_ranks(cases, layout):
    for rank in cases[f"logged, {layout}"]:
        for report, expected in zip(rank["reports"], rank["expected"], strict=True):
            assert report == pytest.approx(expected, abs=1e-6)
