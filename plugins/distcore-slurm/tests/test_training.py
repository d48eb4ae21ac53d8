"""Each backend's unchanged example, across both nodes of a real Slurm."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
# Holds the first attempt at step 30 until the test has sent its signal, so that the job cannot finish first.
HELD_AT_A_STEP = """
import itertools, os, pathlib, runpy, time
import distcore

def should_stop(strategy, calls=itertools.count(), real=distcore.Strategy.should_stop):
    if next(calls) == 30 and "SLURM_RESTART_COUNT" not in os.environ:
        strategy.barrier()
        pathlib.Path("ready").touch()
        while not real(strategy):
            time.sleep(0.05)
    return real(strategy)

distcore.Strategy.should_stop = should_stop
runpy.run_path({example!r}, run_name="__main__")
"""


def submit(login, python, example, *flags, arguments=()):
    script = EXAMPLES / example
    config = script.with_suffix(".yaml")
    job, process = login.submit("--nodes", 2, *flags, "-c", config, script, *arguments, python=python)
    output = login.finish(process)
    assert " NodeList=node[01-02]" in login.show(job)
    return output


def srun(login, python, example, *flags):
    script = EXAMPLES / example
    return login.run("srun", "-K", *flags, python, script, env={"DISTCORE_CONFIG": str(script.with_suffix(".yaml"))})


def number(pattern, output):
    match = re.search(pattern, output)
    assert match, output
    return float(match[1])


def test_lightning_through_submit(login, python_with):
    output = submit(login, python_with("lightning"), "lightning/digits.py", "-n", 1)
    assert number(r"held-out digits: ([\d.]+)% \(2 processes\)", output) > 90


@pytest.mark.parametrize(
    ("backend", "example", "result"),
    [
        ("paddle", "paddle/collective.py", r"final loss ([\d.]+) on {} rank"),
        ("mindspore", "mindspore/data_parallel.py", r"world {}: .* final loss ([\d.]+)"),
    ],
    ids=["paddle", "mindspore"],
)
def test_submit_and_plain_srun_end_as_one_process_does(login, python_with, backend, example, result):
    python = python_with(backend)
    alone = pytest.approx(number(result.format(1), srun(login, python, example, "-n1")), abs=1e-4)
    assert number(result.format(2), submit(login, python, example, "-n", 1)) == alone
    assert number(result.format(2), srun(login, python, example, "-N2")) == alone


def test_deepspeed_through_submit_ends_as_one_torch_process_does(login, python_with):
    python, result = python_with("deepspeed"), r"test loss ([\d.]+) after 30 steps"
    alone = number(result, srun(login, python, "torch/train.py", "-n1"))
    flags = ("-n", 1, "--backend", "deepspeed", "--strategy", "deepspeed_stage_3")
    output = submit(login, python, "torch/train.py", *flags, arguments=["--checkpoint=sharded"])
    assert number(result, output) == pytest.approx(alone, abs=1e-4)
    assert any(login.folder.glob("sharded/**/zero_pp_rank_1_*"))


def test_paddle_servers_through_submit(login, python_with):
    flags = ("-n", 1, "--set", "paddle.servers=2")
    output = submit(login, python_with("paddle-ps"), "paddle/click_model.py", *flags, arguments=["--steps=2000"])
    assert number(r"final loss ([\d.]+) on 2 trainer", output) < number(r"first loss ([\d.]+)", output) / 2


def test_a_signalled_job_is_requeued_and_ends_with_the_uninterrupted_weights(login, python_with):
    python, folder = python_with("torch"), login.folder
    path = {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
    login.sbatch("examples/slurm/by_hand.sbatch", folder / "whole", "--steps=60", cwd=ROOT, env=path)

    (folder / "held.py").write_text(HELD_AT_A_STEP.format(example=str(EXAMPLES / "slurm/resumable.py")))
    job, process = login.submit("-c", EXAMPLES / "slurm/job.yaml", "held.py", "resumed", "--steps=60", python=python)
    login.wait_for("ready", process)
    login.run("scancel", "--signal=USR1", job)
    followed = login.finish(process)

    assert "Restarts=1" in login.show(job)
    for log in (followed, (folder / f"slurm-{job}.out").read_text()):
        assert re.findall(r"starting at step \d+|stopped at step \d+|step \d+:|requeued$", log, re.MULTILINE) == [
            *("starting at step 0", "step 20:", "stopped at step 30", "requeued"),
            *("starting at step 30", "step 40:", "step 60:"),
        ]
    assert (folder / "resumed/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
