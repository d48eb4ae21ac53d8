"""Each backend's unchanged example, across both nodes of a real Slurm."""

import re

import pytest
from example_jobs import COLLECTIVE, EXAMPLES, MINDSPORE, PADDLE, SERVERS, each_of
from hosts import path_with

pytestmark = pytest.mark.cluster

# Holds the first attempt at step 30 until the test has sent its signal, so that the job cannot finish first.
HELD_AT_A_STEP = """
import os, pathlib, runpy, time
import distcore

def train(engine, *arguments, real=distcore.Engine.train, **keywords):
    for step in real(engine, *arguments, **keywords):
        yield step
        if step.number == 30 and "SLURM_RESTART_COUNT" not in os.environ:
            pathlib.Path("ready").touch()
            while not pathlib.Path(os.environ["DISTCORE_EVENTS"]).with_name("stop").exists():
                time.sleep(0.05)

distcore.Engine.train = train
runpy.run_path({example!r}, run_name="__main__")
"""


@each_of(*COLLECTIVE, SERVERS)
def test_every_backend_trains_through_submit(example, login, python_with):
    python = python_with(example.virtualenv)
    command = example.command(login.folder)
    job, process = login.submit("--nodes", 2, "-n", 1, "-c", example.config, *command, python=python)
    processes = [process]
    # Under plain srun these two make their frameworks' own variables, and MindSpore starts its scheduler. Both jobs
    # run at once, since joining is mostly waiting.
    if example in (PADDLE, MINDSPORE):
        folder = login.folder / "plain"
        folder.mkdir()
        config = {"DISTCORE_CONFIG": str(example.config)}
        processes.append(login.start("srun", "-K", "-N2", python, *command, env=config, cwd=folder))
    outputs = [login.finish(process) for process in processes]
    assert " NodeList=node[01-02]" in login.show(job)
    example.assert_trained(outputs, python, login.folder)


def test_a_signalled_job_is_requeued_and_ends_with_the_uninterrupted_weights(login, python_with):
    python = python_with("torch")
    folder = login.folder
    path = {"PATH": path_with(python)}
    login.sbatch("examples/slurm/by_hand.sbatch", folder / "whole", "--steps=60", cwd=EXAMPLES.parent, env=path)

    (folder / "held.py").write_text(HELD_AT_A_STEP.format(example=str(EXAMPLES / "slurm/resumable.py")))
    job, process = login.submit("-c", EXAMPLES / "slurm/job.yaml", "held.py", "resumed", "--steps=60", python=python)
    login.wait_for("ready", process)
    login.run("scancel", "--signal=USR1", job)
    followed = login.finish(process)

    assert "Restarts=1" in login.show(job)
    for log in (followed, (folder / f"slurm-{job}.out").read_text()):
        events = re.findall(r"step \d+: loss|requeued$", log, re.MULTILINE)
        assert events == ["step 20: loss", "requeued", "step 40: loss", "step 60: loss"], log
    assert (folder / "resumed/model.safetensors").read_bytes() == (folder / "whole/model.safetensors").read_bytes()
