"""The Engine's own check on MindSpore. The script has the cases."""

import pytest

pytestmark = pytest.mark.framework


def test_the_check_stops_a_job_that_has_gone_wrong_and_no_other(cli, scripts, tmp_path):
    launch = ("run", "--backend", "mindspore", "-n", 2, "--preload", "mindspore")
    done = cli(*launch, scripts / "self_check.py", tmp_path, env={"GLOG_v": "3"}, timeout=400)
    assert done.stdout.count("all cases passed") == 2
