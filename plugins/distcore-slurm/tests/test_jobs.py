"""Snapshots, sweeps and finding jobs again, on a real Slurm."""

import json
import os
import re
import sys
from pathlib import Path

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


def submit(login, *words):
    return json.loads(login.run(*DISTCORE, "submit", "--to=slurm", "--json", "--no-python", *words))["id"]


@pytest.fixture
def forget(login, rig):
    """Have the controller purge the jobs that have ended, as it does after five minutes. The rig has no accounting."""
    config = Path(rig, "slurm.conf")
    original = config.read_text()

    def reconfigure(text):
        config.write_text(text)
        login.run("scontrol", "reconfigure")

    def purge(*ids):
        reconfigure(original + "MinJobAge=2\n")
        for job in ids:
            wait = f"while scontrol show job {job}; do sleep 0.5; done"
            assert "Invalid job id" in login.run("timeout", 200, "sh", "-c", wait)

    yield purge
    reconfigure(original)


def test_queued_jobs_run_their_snapshot_and_are_found_after_slurm_has_forgotten_them(login, forget):
    files = {"sweep.py": SWEEP, "scripts/train.py": TRAIN, "scripts/helper.py": "VERSION = 1", "pyproject.toml": ""}
    files |= {"src/library.py": "VERSION = 1", "data/input": "data", ".gitignore": "data\n"}
    for name, text in files.items():
        (login.folder / name).parent.mkdir(exist_ok=True)
        (login.folder / name).write_text(text)
    login.run("git", "init", "-q")
    python_path = {"PYTHONPATH": os.pathsep.join(["src", *filter(None, [os.environ.get("PYTHONPATH")])])}
    sweeps = [login.start(sys.executable, "sweep.py", env=python_path) for _ in range(2)]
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

    options = ("--set=slurm.options.array=0-2", "--set=slurm.options.output=%x.%j.log")
    array = submit(login, *options, "sh", "-c", "echo task $SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID")
    stopped = submit(login, "sh", "-c", "trap 'exit 0' TERM; touch ready; while :; do sleep 0.1; done")
    login.run("timeout", 200, "sh", "-c", "until [ -e ready ]; do sleep 0.1; done")
    login.run("scancel", stopped)

    forget(good, bad, cancelled, cancelled_elsewhere, array, stopped)
    found = states(login, cwd="/")
    assert found.pop(stopped)[0] == "cancelled"
    assert found == {
        good: ("succeeded", 0),
        bad: ("failed", 7),
        cancelled: ("cancelled", None),
        cancelled_elsewhere: ("unknown", None),
        array: ("failed", 2),
    }
    assert login.run(*DISTCORE, "logs", bad, cwd="/") == (login.folder / f"slurm-{bad}.out").read_text()
    assert sorted(re.findall(r"^task (\d)$", login.run(*DISTCORE, "logs", array), re.M)) == ["0", "1", "2"]
    assert "there is no log" in login.run(*DISTCORE, "logs", cancelled, code=1)
    refusals = login.run(*DISTCORE, "cancel", good, cancelled_elsewhere, code=1)
    assert f"{good} has already ended" in refusals
    assert f"no longer knows job {cancelled_elsewhere}" in refusals


def test_a_traceback_is_in_the_log_once_and_is_found_by_name_and_rank(login):
    script = (
        "import os, time\nif os.environ['RANK'] == '1':\n    raise ValueError('rate ' + 'too high')\ntime.sleep(60)"
    )
    (login.folder / "sweep.py").write_text(script)
    _, process = login.submit("--nodes=2", "-n1", "sweep.py")
    assert login.finish(process, code=1).count("rate too high") == 1
    assert login.run(*DISTCORE, "logs", "sweep", "--rank=1", "--tail=1") == "[rank 1] ValueError: rate too high\n"


def test_a_job_that_another_shell_took_off_the_queue_has_no_exit_code(login):
    job = submit(login, "--set=slurm.options.hold=true", "true")
    login.run("scancel", job)
    assert states(login) == {job: ("cancelled", None)}


KILL_A_LAUNCHER = """
import os, psutil, time
attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
print("attempt", attempt, "has", os.environ["DISTCORE_CLUSTER_GRACE"], "s to save")
if attempt < 2:
    if os.environ["RANK"] == "1":
        psutil.Process().parents()[attempt].kill()  # each of the two processes of this rank's own launcher
    time.sleep(60)
os.kill(os.getpid(), 9)  # as for want of memory, which is the script's own failure
"""


def test_a_job_is_requeued_when_a_launcher_is_killed_but_not_when_a_rank_is(login):
    (login.folder / "job.py").write_text(KILL_A_LAUNCHER)
    _, process = login.submit("--nodes=2", "-n1", "--set=slurm.requeue=true", "job.py")
    output = login.finish(process, code=137)
    assert output.count("lost a launcher, and is requeued") == 2
    assert "attempt 2 has 30 s to save" in output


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
