"""Lightning's Trainer, with a data loader's workers, under Slurm's own signals."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

SCRIPT = Path(__file__).with_name("preempted_trainer.py")


def test_a_trainer_saves_at_the_time_limits_signal_and_at_a_requeue(login, python_with, until):
    flags = ("--backend", "lightning", "--nodes", 2, "-n", 1, "--grace", 25)
    settings = ("--set", "slurm.requeue=true", "--set", "slurm.time=30")
    job, process = login.submit(*flags, *settings, SCRIPT, python=python_with("lightning"))
    log = login.folder / f"slurm-{job}.out"

    # The signal is due 120 s before the limit, so Slurm sends it once the limit has been brought that near.
    login.wait_for("held-4", process)
    login.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: "stopped by a signal" in log.read_text(), 150)
    until(lambda: not login.run("scontrol", "update", f"JobId={job}", "TimeLimit=30", code=None))  # refused as it ends

    login.wait_for("held-13", process)
    login.run("scontrol", "requeue", job)
    login.finish(process)

    text = log.read_text()
    assert re.findall(r"(starting|stopped by a signal) at step (\d+)", text) == [
        *(("starting", "0"), ("stopped by a signal", "4")),
        *(("starting", "4"), ("stopped by a signal", "13")),
        ("starting", "13"),
    ], text
    assert "Traceback" not in text
    assert "Restarts=2" in login.show(job)
    assert float(re.search(r"difference (\S+)", text)[1]) < 1e-6
