"""Snapshots, sweeps and finding jobs again, on a real Slurm."""

import json
import re
import shutil
import sys

import pytest

pytestmark = pytest.mark.cluster

DISTCORE = (sys.executable, "-m", "distcore")
SWEEP = """
import distcore
config = {"resources": {"nodes": 2, "procs_per_node": 1}, "slurm": {"options": {"hold": True}}}
for code in (0, 7):
    print(distcore.submit("scripts/train.py", code, config=config, to="slurm", snapshot=True).id)
"""
TRAIN = """
import sys, helper, library
print("ran", helper.VERSION, library.VERSION, open("data/input").read())
sys.exit(int(sys.argv[1]))
"""


def states(login, **options):
    jobs = json.loads(login.run(*DISTCORE, "jobs", "--json", **options))["jobs"]
    return {job["id"]: (job["state"], job["exit_code"]) for job in jobs}


def wait_until_ended(login, *ids):
    login.run("sh", "-c", f'while [ -n "$(squeue --noheader --jobs={",".join(ids)})" ]; do sleep 0.2; done')


@pytest.fixture
def forgetful(tmp_path_factory, monkeypatch):
    """Make scontrol answer as it does some minutes after a job's end. The rig has no accounting."""

    def forget():
        folder = tmp_path_factory.mktemp("bin")
        (folder / "scontrol").write_text(f"#!/bin/sh\nexec {shutil.which('scontrol')} show job 999999\n")
        (folder / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=":")

    return forget


def test_queued_jobs_run_their_snapshot_and_are_found_after_slurm_has_forgotten_them(login, forgetful):
    files = {"sweep.py": SWEEP, "scripts/train.py": TRAIN, "scripts/helper.py": "VERSION = 1", "pyproject.toml": ""}
    files |= {"src/library.py": "VERSION = 1", "data/input": "data", ".gitignore": "data\n"}
    for name, text in files.items():
        (login.folder / name).parent.mkdir(exist_ok=True)
        (login.folder / name).write_text(text)
    login.run("git", "init", "-q")
    sweeps = [login.start(sys.executable, "sweep.py", env={"PYTHONPATH": "src"}) for _ in range(2)]
    good, bad, cancelled, cancelled_elsewhere = (job for sweep in sweeps for job in login.finish(sweep).split())
    assert len(list((login.folder / ".distcore/snapshots").glob("*/scripts/train.py"))) == 1
    assert ".distcore" not in login.run("git", "status", "--short")
    assert set(states(login).values()) == {("pending", None)}

    for name in ("scripts/train.py", "scripts/helper.py", "src/library.py"):
        (login.folder / name).write_text("raise SystemExit('edited')")
    assert login.run(*DISTCORE, "cancel", cancelled, cwd="/") == f"cancelled {cancelled}\n"
    assert "JobState=CANCELLED" in login.show(cancelled)
    login.run("scancel", cancelled_elsewhere)
    login.run("scontrol", "update", f"JobId={good}", "JobName=renamed")
    login.run("scontrol", "release", f"{good},{bad}")
    assert login.run(*DISTCORE, "logs", "-f", good, cwd="/").count("ran 1 1 data\n") == 2
    wait_until_ended(login, good, bad)

    forgetful()
    assert states(login, cwd="/") == {
        good: ("succeeded", 0),
        bad: ("failed", 7),
        cancelled: ("cancelled", 143),
        cancelled_elsewhere: ("unknown", None),
    }
    assert login.run(*DISTCORE, "logs", bad, cwd="/") == (login.folder / f"slurm-{bad}.out").read_text()
    assert "already ended" in login.run(*DISTCORE, "cancel", good)
    assert "there is no log" in login.run(*DISTCORE, "logs", cancelled, code=1)


def test_logs_tell_a_cancelled_job_and_an_arrays_worst_task(login, forgetful):
    def submit(*words):
        return json.loads(login.run(*DISTCORE, "submit", "--to=slurm", "--json", *words))["id"]

    options = ("--set=slurm.options.array=0-2", "--set=slurm.options.output=%x.%j.log")
    array = submit(*options, "--no-python", "sh", "-c", "echo task $SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID")
    stopped = submit("--no-python", "sh", "-c", "trap 'exit 0' TERM; touch ready; while :; do sleep 0.1; done")
    login.run("timeout", 200, "sh", "-c", "until [ -e ready ]; do sleep 0.1; done")
    login.run("scancel", stopped)
    wait_until_ended(login, array, stopped)
    forgetful()
    found = states(login)
    assert (found[array], found[stopped][0]) == (("failed", 2), "cancelled")
    assert sorted(re.findall(r"^task (\d)$", login.run(*DISTCORE, "logs", array), re.M)) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("settings", "cpus"),
    [
        (["slurm.options.gres=gpu:2"], 2),
        (["slurm.options.exclusive=user", "resources.procs_per_node=3"], 3),
        (["slurm.partition=generous", "slurm.gpus_per_node=2"], 6),
    ],
)
def test_each_worker_gets_a_cpu_and_the_sites_default_for_each_gpu(login, settings, cpus):
    report = ("sh", "-c", "echo step $(scontrol show step $SLURM_JOB_ID.0)")
    job, process = login.submit(*(f"--set={setting}" for setting in settings), "--no-python", *report)
    assert re.search(r"step .* CPUs=(\d+)", login.finish(process))[1] == str(cpus)
    assert f"NumCPUs={cpus} " in login.show(job)
