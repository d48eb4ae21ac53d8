"""Drawn scripts with the habits of real ones end with the weights of one plain process, in every layout.

DISTCORE_TEST_SEEDS=FIRST:COUNT runs that many seeds on 1, 2 and 4 ranks, in place of the short run on 2.
"""

import os

import pytest

pytestmark = [pytest.mark.framework, pytest.mark.same_answer]
SEEDS = os.environ.get("DISTCORE_TEST_SEEDS")


@pytest.fixture(scope="module", params=[1, 2, 4] if SEEDS else [2])
def cases(request, launch):
    first, count = (SEEDS or "0:6").split(":")
    return launch("differential.py", request.param, first, count, timeout=500 + 10 * int(count))


def is_right(rank):
    return rank["weights"] < 1e-6 and rank["losses"] < 2e-6


@pytest.mark.timeout(0)  # the launch has its own, which grows with the seeds
def test_every_script_ends_with_the_weights_of_one_process(cases):
    results = [rank for name, ranks in cases.items() if not name.startswith("broken") for rank in ranks]
    assert results
    assert [rank for rank in results if not is_right(rank)] == []


@pytest.mark.parametrize("cases", [2], indirect=True)
@pytest.mark.parametrize("fault", ["wrong_loss_scale", "no_gradient_average", "forgetful_resume"])
def test_the_comparison_notices_a_fault_that_is_put_in_on_purpose(cases, fault):
    main = cases[f"broken: {fault}"][0]
    assert not is_right(main)
    assert main["weights"] > 1e-3
