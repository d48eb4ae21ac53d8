"""How a job's state is read, with small shell scripts standing in for Slurm's programs."""

import pytest

import distcore
from distcore_slurm.status import Status
from distcore_slurm.target import SlurmTarget


@pytest.mark.parametrize(
    ("state", "exit_code", "code"),
    [("COMPLETED", "0:0", 0), ("FAILED", "3:0", 3), ("CANCELLED", "0:15", 143), ("TIMEOUT", "0:0", 1)],
)
def test_only_a_completed_job_has_exit_code_zero(state, exit_code, code):
    assert Status(state=state, exit_code=exit_code).code == code


def test_wait_outlasts_an_outage_and_then_asks_accounting(programs, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    answers = "[ -e asked ] && echo 'Invalid job id specified' || echo 'Unable to contact slurm controller'"
    programs(scontrol=f"({answers}) >&2; touch asked; exit 1", sacct="echo '42|n1|CANCELLED by 0|5:0|||'")
    assert SlurmTarget().wait("42") == 5
    programs(sacct="exit 1")
    with pytest.raises(distcore.SubmitError, match="knows job 42"):
        SlurmTarget().wait("42")


STOPPED = "slurmstepd-n1: error: *** JOB 42 ON n1 CANCELLED AT 2026-01-01T00:00:00{} ***\n"
ENDED = "distcore: job 42 ended with exit code {}\n"


@pytest.mark.parametrize(
    ("log", "state", "code"),
    [
        ("50%\r100%" + ENDED.format(0), "succeeded", 0),
        (ENDED.format(3), "failed", 3),
        (STOPPED.format("") + ENDED.format("0 after SIGTERM"), "cancelled", 1),
        (STOPPED.format(" DUE to SIGNAL Terminated"), "cancelled", 1),
        (STOPPED.format(" DUE TO TIME LIMIT"), "failed", 1),
        (STOPPED.format(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"), "failed", 1),
        (STOPPED.format(" DUE TO JOB REQUEUE") + ENDED.format("75 after SIGTERM") + ENDED.format(0), "succeeded", 0),
        (STOPPED.format(" DUE TO JOB REQUEUE") + ENDED.format("75 after SIGTERM"), "unknown", None),
        (ENDED.format(0).replace("42", "421"), "unknown", None),
    ],
)
def test_the_log_says_how_a_forgotten_job_ended(programs, tmp_path, log, state, code):
    programs(scontrol="echo 'Invalid job id specified' >&2; exit 1", sacct="exit 1")
    (tmp_path / "a [b]-0042-n1.log").write_text(log)
    details = {"name": "a [b]", "user": "me", "directory": str(tmp_path), "output": "%x-%4j-%N.log"}
    status = SlurmTarget().status(distcore.JobReference(id="42", details=details))
    assert status.state == state
    assert status.exit_code == code


def test_a_reused_id_is_not_cancelled(programs, tmp_path):
    programs(scontrol="printf 'JobId=42 JobName=other\\n   JobState=RUNNING Reason=None\\n'", scancel="touch cancelled")
    with pytest.raises(distcore.SubmitError, match="no longer knows"):
        SlurmTarget().cancel(distcore.JobReference(id="42", details={"name": "mine"}))
    assert not (tmp_path / "cancelled").exists()


@pytest.mark.parametrize("program", ["scontrol", "sacct"])
@pytest.mark.parametrize(
    ("user", "directory", "name", "state"),
    [
        ("me", "/work", "renamed|later", "failed"),
        ("me", "/moved", "train", "failed"),
        ("me", "/other", "other", "unknown"),
        ("someone", "/other", "train", "unknown"),
    ],
)
def test_another_job_with_the_same_id_is_not_taken_for_ours(programs, program, user, directory, name, state):
    """Two clusters that share a home folder have the same ids."""
    answers = {
        "scontrol": f"JobId=42 JobName={name}\n   UserId={user}(7) GroupId=a(7)\n   JobState=FAILED Reason=None\n"
        f"   Requeue=0 Restarts=0 ExitCode=3:0\n   WorkDir={directory}\n",
        "sacct": f"42|n1|FAILED|3:0|{user}|{directory}|{name}",
    }
    programs(scontrol="echo 'Invalid job id specified' >&2; exit 1", sacct="exit 1")
    programs(**{program: f"echo '{answers[program]}'"})
    job = distcore.JobReference(id="42", details={"name": "train", "user": "me", "directory": "/work"})
    assert SlurmTarget().status(job).state == state


def test_wait_gives_up_on_a_controller_that_stays_away(programs, monkeypatch):
    monkeypatch.setattr("distcore_slurm.client._OUTAGE_SECONDS", 0)
    programs(scontrol="echo 'Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(distcore.SubmitError, match=r"lost track of job 42.*Unable to contact"):
        SlurmTarget().wait("42")


def test_many_jobs_take_a_few_queries(programs, tmp_path):
    programs(
        squeue="echo >> calls; printf '1|PENDING|Priority|me|/a|x\\n2|FAILED|None|me|/a|x\\n3|RUNNING|None|me|/b|y\\n'",
        sacct="echo >> calls; printf '4_1|n1|FAILED|7:0|me|/a|x\\n5|None assigned|CANCELLED by 7|0:0|me|/a|x\\n'",
        scontrol="echo >> calls; exit 1",
    )
    details = {"name": "x", "user": "me", "directory": "/a"}
    jobs = [distcore.JobReference(id=str(number), details=details) for number in range(1, 5001)]
    pending, just_ended, taken_by_another, failed, never_ran, *forgotten = SlurmTarget.statuses(jobs)
    assert pending == distcore.JobStatus(state="pending", reason="Priority")
    assert just_ended is None  # only scontrol has its exit code
    assert failed == distcore.JobStatus(state="failed", exit_code=7)
    assert never_ran == distcore.JobStatus(state="cancelled", exit_code=None)
    assert {status.state for status in (taken_by_another, *forgotten)} == {"unknown"}
    assert len((tmp_path / "calls").read_text()) == 4


def test_a_job_that_a_federation_has_moved_is_found_and_cancelled(programs, tmp_path):
    record = "JobId=67108906 JobName=x\\n   JobState=RUNNING Reason=None\\n   Requeue=0 Restarts=0 ExitCode=0:0\\n"
    programs(
        scontrol=f"""if [ "$1" = --federation ]; then printf '{record}'; else echo 'Invalid job id' >&2; exit 1; fi""",
        scancel='echo "$@" > cancelled',
    )
    job = distcore.JobReference(id="67108906", details={"cluster": "origin"})
    assert SlurmTarget().status(job).state == "running"
    SlurmTarget().cancel(job)
    assert (tmp_path / "cancelled").read_text() == "67108906\n"
