"""Submit, query, follow and cancel a job through Slurm's own programs."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import distcore
from distcore_slurm.logs import LogReader, ends_in_logs, fill_in_from_record, find_logs

_COMMAND_SECONDS = 120
#: How long the controller may be unreachable, as when it restarts, before following a job is given up.
_OUTAGE_SECONDS = 600
_LONGEST_POLL_SECONDS = 10
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"REVOKED", "TIMEOUT"}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
#: These variables say how to reach Slurm. Inside a job, the other SLURM_ variables describe that job.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True, kw_only=True)
class Status:
    """Slurm's state of a job, or of one task of an array."""

    state: str
    #: ``CODE:SIGNAL``
    exit_code: str
    reason: str = "None"
    logs: tuple[str, ...] = ()

    @property
    def code(self) -> int:
        """0 only for a job that completed. A cancelled job may have exited cleanly, but it did not finish."""
        code, _, signal = self.exit_code.partition(":")
        return (128 + int(signal) if int(signal) else int(code)) % 256 or int(self.state != "COMPLETED")

    def to_job_status(self) -> distcore.JobStatus:
        if self.state in _WAITING:
            return distcore.JobStatus(state="pending", reason="" if self.reason == "None" else self.reason)
        if self.state not in _ENDED:
            return distcore.JobStatus(state="running", reason="" if self.state == "RUNNING" else self.state)
        if self.state == "CANCELLED":
            return distcore.JobStatus(state="cancelled", exit_code=self.code)
        reason = "" if self.state in ("COMPLETED", "FAILED") else self.state
        return distcore.JobStatus(state="failed" if self.code else "succeeded", exit_code=self.code, reason=reason)


class NoAnswer(distcore.SubmitError):
    """The controller did not answer. It may do so later."""


def sbatch(script: str, directives: Sequence[str]) -> tuple[str, str]:
    """Return the new job's id, and its cluster if sbatch names one."""
    hidden = ["SBATCH_WAIT"]
    if "SLURM_JOB_ID" in os.environ:  # the new job's srun would take this job's memory and CPU masks as its options
        hidden += [name for name in os.environ if name.startswith("SLURM_") and name not in _CLIENT_VARIABLES]
    # Variables such as SBATCH_PARTITION override a script's directives, and only the command line overrides them.
    done = _run(["sbatch", "--parsable", *directives], dict.fromkeys(hidden), script)
    match = re.search(r"^([0-9]+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
    if done.returncode or not match:
        cause = (done.stderr or done.stdout).strip() or f"exit code {done.returncode}, and no job id"
        raise distcore.SubmitError(f"sbatch did not accept the job: {cause}")
    sys.stderr.write(done.stderr)
    return match[1], match[2] or ""


def has_default_cpus_per_gpu(partitions: str | None, clusters: str | None) -> bool:
    """Whether the site sets DefCpuPerGPU for each of these partitions, or for the default one. False if unknown."""
    try:
        config, listing = _site_settings(clusters, os.environ.get("SLURM_CONF"))
    except distcore.SubmitError:
        return False
    names = [f"PartitionName={name} " for name in partitions.split(",")] if partitions else [" Default=YES "]
    lines = [line for line in listing.splitlines() if any(name in line for name in names)]
    is_set = re.compile(r"DefCpuPerGPU *= *[1-9]", re.IGNORECASE).search
    return bool(is_set(config) or (lines and all(map(is_set, lines))))


@functools.cache
def _site_settings(clusters: str | None, config_file: str | None) -> tuple[str, str]:
    """What scontrol says of the cluster and its partitions. A sweep asks only once for each ``config_file``."""
    command = ["scontrol", *([f"--clusters={clusters}"] if clusters else []), "--oneliner", "show"]
    return _run([*command, "config"], {}).stdout, _run([*command, "partition"], {}).stdout


def cancel(job: distcore.JobReference) -> None:
    if not _from_controller(job):  # scancel would say nothing, or end another job that now has this id
        raise distcore.SubmitError(f"Slurm no longer knows job {job.id}, so there is nothing to cancel")
    done = _ask(job, "scancel", job.id)
    if done.returncode:
        raise distcore.SubmitError(f"scancel did not cancel job {job.id}: {done.stderr.strip()}")


def task_statuses(job: distcore.JobReference) -> list[Status]:
    """The controller forgets a job some minutes after its end. Accounting, or else the job's log, still knows."""
    statuses = _from_controller(job)
    if statuses is None:
        statuses = _from_accounting(job)
    # The controller forgets an array's tasks one by one, and those may be the ones that failed.
    if not statuses or ("array" in job.details and all(status.state in _ENDED for status in statuses)):
        statuses += [Status(state=state, exit_code=f"{code}:0") for state, code in ends_in_logs(job)]
    return statuses


def overall(statuses: Sequence[Status]) -> Status:
    """The status of a whole array: that of a running task, or else a pending task, or else the highest exit code."""
    unfinished = sorted(
        (each for each in statuses if each.state not in _ENDED), key=lambda each: each.state in _WAITING
    )
    return unfinished[0] if unfinished else max(statuses, key=lambda status: (status.code, status.state))


def forgotten_message(job: distcore.JobReference) -> str:
    return f"neither scontrol nor sacct knows job {job.id}, and its log does not say how it ended"


def log_paths(job: distcore.JobReference, statuses: Sequence[Status]) -> list[str]:
    paths = [path for status in statuses for path in status.logs]
    is_waiting = bool(statuses) and overall(statuses).state == "PENDING"
    # While a job waits, a file of its log's name may be an earlier job's.
    found = find_logs(job) if ("array" in job.details or not paths) and not is_waiting else []
    return list(dict.fromkeys([*found, *paths]))


def follow(job: distcore.JobReference) -> Iterator[bytes | Status]:
    """Yield the job's output as it grows, through any requeue, and its status after each poll, until it has ended."""
    reader = LogReader()
    pause = 0.25
    last_answer = time.monotonic()
    last_state = ""
    while True:
        try:
            statuses = task_statuses(job)
            last_answer = time.monotonic()
        except NoAnswer as error:
            if time.monotonic() - last_answer > _OUTAGE_SECONDS:
                raise distcore.SubmitError(f"lost track of job {job.id}, which may still run: {error}") from None
            time.sleep(_LONGEST_POLL_SECONDS)
            continue
        reader.add(log_paths(job, statuses))
        yield from reader.read_new()
        if statuses:
            yield (status := overall(statuses))
        if not statuses or status.state in _ENDED:
            for path in reader.unreadable():
                print(f"distcore: cannot read the log {path}; its folder must exist, and be shared", file=sys.stderr)
            return
        # The controller is shared, so it is asked less and less often. The logs are still read four times a second.
        pause = min(pause * 1.2, _LONGEST_POLL_SECONDS) if status.state == last_state else 0.25
        deadline = time.monotonic() + pause
        last_state = status.state
        while time.monotonic() < deadline:
            time.sleep(0.25)
            yield from reader.read_new()


def wait(job: distcore.JobReference) -> int:
    status = None
    reported = ""
    for item in follow(job):
        if isinstance(item, bytes):
            sys.stdout.buffer.write(item)
            sys.stdout.buffer.flush()
            continue
        status = item
        state = status.state + (f" ({status.reason})" if status.state == "PENDING" and status.reason != "None" else "")
        if state != reported and status.state != "COMPLETING":
            print(f"distcore: job {job.id} is {state}", file=sys.stderr, flush=True)
            reported = state
    if status is None or status.state not in _ENDED:
        raise distcore.SubmitError(forgotten_message(job))
    return status.code


def _from_controller(job: distcore.JobReference) -> list[Status] | None:
    """None if the controller has forgotten the id, and an empty list if the id now belongs to another job."""
    done = _ask(job, "scontrol", "show", "job", job.id)
    if "Invalid job id" in done.stderr or done.stdout.startswith("slurm_load_jobs error: Invalid job id"):
        return None
    statuses = []
    for record in re.split(r"^JobId=", done.stdout, flags=re.MULTILINE)[1:]:
        name = record.partition("\n")[0].partition(" JobName=")[2]
        user, directory = (
            re.search(rf"^ +{field}", record, re.MULTILINE) for field in (r"UserId=(.+?)\(", "WorkDir=(.+)")
        )
        if _is_another_job(job, user[1] if user else "", directory[1] if directory else "", name):
            return []
        # A job's name ends the first line and its paths have lines of their own, so neither is mistaken for a field.
        state = re.search(r"^ +JobState=(\w+) Reason=(\S+)", record, re.MULTILINE)
        code = re.search(r"^ +Requeue=.* ExitCode=([0-9]+:[0-9]+)", record, re.MULTILINE)
        if state and code:
            has_started = state[1] != "PENDING" or re.search(r"^ +Requeue=\d Restarts=[1-9]", record, re.MULTILINE)
            paths = re.findall(r"^ +Std(?:Out|Err)=(.+)$", record, re.MULTILINE) if has_started else []
            logs = tuple(fill_in_from_record(path, record) for path in paths)
            statuses.append(Status(state=state[1], reason=state[2], exit_code=code[1], logs=logs))
    if done.returncode or not statuses:
        raise NoAnswer(done.stderr.strip() or "scontrol shows no state")
    return statuses


def _is_another_job(job: distcore.JobReference, user: str = "", directory: str = "", name: str = "") -> bool:
    """Slurm reuses ids, and two clusters may share a home folder. One difference is no proof: a job may be renamed."""

    def differs(key: str, value: str) -> bool:
        return bool(value) and value.strip() != job.details.get(key, value).strip()

    return directory != job.details.get("directory") and (differs("user", user) or differs("name", name))


def _from_accounting(job: distcore.JobReference) -> list[Status]:
    flags = ["--allocations", "--noheader", "--parsable2", "--format=State,ExitCode,User,WorkDir,JobName"]
    try:
        output = _ask(job, "sacct", *flags, f"--jobs={job.id}").stdout
    except distcore.SubmitError:  # many clusters have no accounting
        return []
    rows = re.findall(r"^(\w+)[^|\n]*\|([0-9]+:[0-9]+)\|?(.*)$", output, re.MULTILINE)
    return [
        Status(state=state, exit_code=code)
        for state, code, identity in rows
        # The controller has forgotten the job, so a row that says it still runs is stale.
        if state in _ENDED and not _is_another_job(job, *identity.split("|", 2))
    ]


def _ask(job: distcore.JobReference, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a program against the cluster that the job was sent to, whatever this shell's settings are."""
    cluster = [f"--clusters={job.details['cluster']}"] if "cluster" in job.details else []
    changes: dict[str, str | None] = {name: None for name in os.environ if name.startswith("SCANCEL_")}
    if "SLURM_CONF" in job.details:
        changes["SLURM_CONF"] = job.details["SLURM_CONF"]
    return _run([program, *cluster, *arguments], changes)


def _run(
    command: Sequence[str], changes: Mapping[str, str | None], stdin: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run a program with these changes to the environment, in which None removes a variable."""
    environ = None
    if any(os.environ.get(name) != value for name, value in changes.items()):
        environ = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    try:
        return subprocess.run(
            command,
            input=stdin,
            env=environ,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        hint = "run this on the cluster's login node"
        hint += ", or copy the output of --dry-run there" if command[0] == "sbatch" else ""
        raise distcore.SubmitError(f"cannot run {command[0]}: {error.strerror}; {hint}") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s; see squeue before you retry") from None
