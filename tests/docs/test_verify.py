"""distcore verify on the backends other than torch, whose own tests try each kind of mistake."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.framework

SCRIPT = Path(__file__).parent / "scripts" / "to_verify.py"


@pytest.mark.parametrize(
    ("backend", "flag"),
    [
        ("deepspeed", "--set=parallel.zero_stage=3"),
        ("lightning", "--strategy=fsdp2"),
        ("paddle", "--set=parallel.zero_stage=1"),
        ("mindspore", "--strategy=ddp"),
    ],
)
def test_a_loss_that_depends_on_the_rank_is_found_and_the_restart_passes(backend, flag, python_with, tmp_path):
    """Its first difference is at step 2, so the seeds, the samples and the dropout have all agreed at step 1."""
    flags = ["--json", "-n", "2", "--backend", backend, flag, "--set=batch.global_size=16"]
    command = [python_with(backend), "-m", "distcore", "verify", *flags, SCRIPT, "rank"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=550)
    report = json.loads(done.stdout)
    (error,) = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert error["code"] == "layout-differs"
    assert error["message"].startswith("at step 2, the loss")
    assert list(report["passed"]) == ["restart"]
    assert done.returncode == 1
    assert list(tmp_path.iterdir()) == []
