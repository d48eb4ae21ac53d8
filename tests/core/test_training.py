"""The parts of the Engine that need no framework: the order of the data, and the comparison."""

import collections
import math
import sys
import weakref
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcore
from distcore.testing import weight_difference
from distcore.training.data.counters import _script_variables
from distcore.training.data.order import Permutation
from distcore.training.updates import UpdateLog


@given(st.integers(1, 300), st.text(max_size=3))
def test_a_shuffle_has_each_index_once(size, seed):
    order = Permutation(size, seed)
    assert sorted(order[place] for place in range(size)) == list(range(size))


def test_the_order_that_checkpoints_refer_to_never_changes():
    assert [Permutation(10**12, "0/0")[place] for place in range(2)] == [223321628717, 168807290349]
    assert [Permutation(8, "0/1")[place] for place in range(8)] == [7, 0, 3, 6, 4, 2, 1, 5]


def test_a_shuffle_is_unbiased():
    orders = [Permutation(5, str(seed)) for seed in range(3000)]
    counts = collections.Counter((order[0], order[1]) for order in orders)
    assert len(counts) == 20
    assert sum((count - 150) ** 2 / 150 for count in counts.values()) < 44  # chi-squared, 19 degrees, p = 0.001


@pytest.mark.filterwarnings("ignore:step .* was skipped")
@pytest.mark.parametrize(("every", "last_step"), [(1, 10), (5, 50), (20, None)])
def test_skipped_updates_are_an_error_once_they_keep_happening(every, last_step):
    log = UpdateLog(SimpleNamespace(is_main=True, plan=SimpleNamespace(precision="fp32")))
    for step in range(1, last_step or 400):
        assert log.add(step, 1.0 if step % every else math.nan) == bool(step % every)
    if last_step:
        with pytest.raises(distcore.DistcoreError, match="NaN or infinite in 10 of the last"):
            log.add(last_step, math.inf)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ({"a": [1.0, 2.0], "b": [math.nan]}, {"a": [1.0, 2.0], "b": [1.0]}, "b holds nan"),
        ({}, {"a": [1.0, 2.0], "b": [1.0]}, "lacks"),
        ({}, {}, "no weights"),
        ({"a": [1.0], "b": [1.0]}, {"a": [1.0, 2.0], "b": [1.0]}, "another shape"),
        ({"a": [0.0, 0.0], "b": [0.0]}, {"a": [0.0, 0.0], "b": [0.0]}, "did not move"),
        ({"a": [1.0, 2.0], "b": [0.0]}, {"a": [1.0, 2.0], "b": [0.001]}, "did not move"),
    ],
)
def test_the_comparison_cannot_pass_by_accident(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        weight_difference(actual, expected, initial={"a": [0.0, 0.0], "b": [0.0]})


def test_the_comparison_gives_the_largest_difference():
    assert weight_difference({"a": [[1.0, 2.5]], "b": 3}, {"a": [[1.25, 2.0]], "b": 3}) == 0.5


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer keeps the variables itself")
def test_reading_a_scripts_variables_keeps_nothing_alive_and_leaves_its_locals_alone():
    def deletes_its_model():
        model = {"weights"}
        reference = weakref.ref(model)
        epoch = 1
        seen = _script_variables()["deletes_its_model.epoch"]
        del model
        return {"saw_epoch": seen == epoch, "model": reference()}

    def keeps_its_settings(rate):
        settings = locals()
        _script_variables()
        return settings

    assert deletes_its_model() == {"saw_epoch": True, "model": None}
    assert keeps_its_settings(0.1) == {"rate": 0.1}
