"""The documented loop, with a data loader's workers, under Slurm's own signals."""

import json
import re
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

SCRIPT = Path(__file__).parents[3] / "tests/helpers/faulty_training.py"
# Slurm's TERM reaches the batch shell too, which must outlast it for the tasks to have time to save.
BATCH_SCRIPT = """#!/bin/bash
trap : TERM
export DISTCORE_STOPPED_CODE=75
srun --ntasks-per-node=1 "$1" -m distcore run --backend torch --set batch.global_size=12 -n 1 "$2" "$3"
echo "srun gave $?"
"""


def test_a_job_saves_at_the_time_limits_signal_and_at_a_requeue_and_goes_on_with_fewer_nodes(login, python_with):
    log = login.folder / "log"
    (login.folder / "job.sbatch").write_text(BATCH_SCRIPT)
    faults = json.dumps({6: ["signal", 0], 19: ["signal", 0]})

    def submit(*options):
        common = ["--parsable", "--nodes=2", "--requeue", f"--output={log}", "--open-mode=append"]
        return login.run("sbatch", *common, *options, "job.sbatch", python_with("torch"), SCRIPT, faults).split()[-1]

    def wait_until(condition):
        deadline = time.monotonic() + 150
        while not condition():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    # The signal is due 120 s before the limit, so it is sent once the limit has been brought that near.
    job = submit("--time=30", "--signal=USR1@120")
    wait_until((login.folder / "struck-6").exists)
    login.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_until(lambda: "srun gave" in log.read_text())

    job = submit()
    wait_until((login.folder / "struck-19").exists)
    login.run("scontrol", "requeuehold", job)
    wait_until(lambda: "JobState=PENDING" in login.show(job))
    login.run("scontrol", "update", f"JobId={job}", "NumNodes=1-1", "NumTasks=1", "NumCPUs=1", "StartTime=now")
    login.run("scontrol", "release", job)
    wait_until(lambda: "JobState=COMPLETED" in login.show(job))

    text = log.read_text()
    assert re.findall(r"starting at step \d+ on \d|saved step \d+", text) == [
        *("starting at step 0 on 2", "saved step 6"),
        *("starting at step 6 on 2", "saved step 19"),
        *("starting at step 19 on 1", "saved step 42"),
    ], text
    assert re.findall(r"srun gave (\d+)", text)[0] == "75", text
    assert "Traceback" not in text, text
    assert float(re.search(r"difference (\S+)", text)[1]) < 1e-6
