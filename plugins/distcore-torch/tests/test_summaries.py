"""The numbers by which the Engine's check compares tensors."""

import math

import pytest

from distcore.training.self_check import summaries

pytestmark = pytest.mark.framework


@pytest.fixture
def numpy():
    import numpy

    return numpy


@pytest.mark.parametrize("size", [1, 13, 14, 832, 833, 2000])
def test_a_change_of_any_one_element_shows(numpy, size):
    values = numpy.random.default_rng(size).normal(size=size)
    summary = summaries.summarize([values])
    assert summary[:-1] == pytest.approx([values[column::13].sum() for column in range(13)])
    for index in (0, size // 2, size - 1):
        changed = values.copy()
        changed[index] += 1e-3
        assert not summaries.are_close(summary, summaries.summarize([changed]), roundings=8)


def test_an_update_that_sums_to_zero_in_each_column_shows(numpy):
    update = numpy.array([[1.0] * 13, [-1.0] * 13]).reshape(-1)
    assert summaries.summarize([update]) != summaries.summarize([numpy.zeros(26)])


def test_rounding_is_no_difference_and_nan_equals_only_nan(numpy):
    values = numpy.random.default_rng(0).normal(size=1000).astype("float32")
    rounded_up = numpy.where(numpy.arange(1000) % 7, values, numpy.nextafter(values, numpy.float32(9)))
    summary = summaries.summarize([values.astype("float64")])
    ruined = summaries.summarize([values.astype("float64") * math.nan])
    assert summaries.are_close(summary, summaries.summarize([rounded_up.astype("float64")]), roundings=4)
    assert summaries.are_close(ruined, ruined, roundings=4)
    assert not summaries.are_close(summary, ruined, roundings=4)
