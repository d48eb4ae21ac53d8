"""The Engine's own check on Paddle. The script has the cases."""

import pytest

pytestmark = pytest.mark.framework


def test_the_check_stops_a_job_that_has_gone_wrong_and_no_other(launch, scripts, tmp_path):
    done = launch(2, {}, scripts / "self_check.py", tmp_path, timeout=400)
    assert done.stdout.count("all cases passed") == 2
