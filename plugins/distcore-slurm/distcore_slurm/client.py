"""Slurm's own programs: send a script, and follow its job."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import distcore

_COMMAND_SECONDS = 120
#: How long the controller may be out of reach, as when it restarts, before following a job is given up.
_OUTAGE_SECONDS = 600
_LONGEST_POLL_SECONDS = 10
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"REVOKED", "TIMEOUT"}
#: These say how to reach Slurm. In a job, the other SLURM_ variables describe that job.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


@dataclass(frozen=True, kw_only=True)
class Status:
    """Of a job, or of one task of an array."""

    state: str
    #: ``CODE:SIGNAL``
    exit_code: str
    reason: str = "None"
    logs: tuple[str, ...] = ()

    @property
    def code(self) -> int:
        """0 only for a job that completed: one that was cancelled may well have stopped cleanly."""
        code, _, signal = self.exit_code.partition(":")
        return (128 + int(signal) if int(signal) else int(code)) % 256 or int(self.state != "COMPLETED")


def sbatch(script: str, directives: Sequence[str]) -> tuple[str, str]:
    """The new job's id, and its cluster where sbatch names one."""
    environ = dict(os.environ)
    if "SLURM_JOB_ID" in environ:  # the new job's srun would read this job's memory and CPU masks as its options
        inherited = [name for name in environ if name.startswith("SLURM_") and name not in _CLIENT_VARIABLES]
        environ = {name: value for name, value in environ.items() if name not in inherited}
    environ.pop("SBATCH_WAIT", None)
    # SBATCH_PARTITION and the like override a script's directives, and only the command line overrides them.
    done = _run(["sbatch", "--parsable", *directives], script, environ)
    match = re.search(r"^([0-9]+)(?:;(\S+))?$", done.stdout, re.MULTILINE)
    if done.returncode or not match:
        cause = (done.stderr or done.stdout).strip() or f"exit code {done.returncode}, and no job id"
        raise distcore.SubmitError(f"sbatch did not take the job: {cause}")
    sys.stderr.write(done.stderr)
    return match[1], match[2] or ""


def follow(job_id: str, cluster_flags: Sequence[str]) -> int:
    """Copy the job's logs to our output until it has ended, through any requeue."""
    offsets: dict[str, int] = {}
    reported, pause, last_answer = "", 0.25, time.monotonic()
    while True:
        try:
            statuses, last_answer = _statuses(job_id, cluster_flags), time.monotonic()
        except _NoAnswer as error:
            if time.monotonic() - last_answer > _OUTAGE_SECONDS:
                raise distcore.SubmitError(f"lost track of job {job_id}, which may still run: {error}") from None
            time.sleep(_LONGEST_POLL_SECONDS)
            continue
        for status in statuses:
            if status.state != "PENDING":  # until then, a log of that name is an earlier job's
                offsets = dict.fromkeys(status.logs, 0) | offsets
        _copy_new_output(offsets)
        unfinished = [status for status in statuses if status.state not in _ENDED]
        shown = unfinished[0] if unfinished else max(statuses, key=lambda status: (status.code, status.state))
        news = shown.state + (f" ({shown.reason})" if shown.state == "PENDING" and shown.reason != "None" else "")
        if news != reported and shown.state != "COMPLETING":
            print(f"distcore: job {job_id} is {news}", file=sys.stderr, flush=True)
            reported, pause = news, 0.25
        if not unfinished:
            for path in [path for path in offsets if not os.access(path, os.R_OK)]:
                print(f"distcore: cannot read the log {path}; its folder must exist, and be shared", file=sys.stderr)
            return shown.code
        # The controller is shared, so it is asked less and less often; the logs are read all the while.
        deadline, pause = time.monotonic() + pause, min(pause * 1.2, _LONGEST_POLL_SECONDS)
        while time.monotonic() < deadline:
            time.sleep(0.25)
            _copy_new_output(offsets)


class _NoAnswer(distcore.SubmitError):
    """A failure that may pass."""


def _statuses(job_id: str, cluster_flags: Sequence[str]) -> list[Status]:
    done = _run(["scontrol", *cluster_flags, "show", "job", job_id])
    if "Invalid job id" in done.stderr + done.stdout:
        return _from_accounting(job_id, cluster_flags)
    statuses = []
    for record in re.split(r"^JobId=", done.stdout, flags=re.MULTILINE)[1:]:
        # A job's name is on the first line and its paths have lines of their own, so neither is taken for a field.
        state = re.search(r"^ +JobState=(\w+) Reason=(\S+)", record, re.MULTILINE)
        code = re.search(r"^ +Requeue=.* ExitCode=([0-9]+:[0-9]+)", record, re.MULTILINE)
        logs = tuple(_fill_in(path, record) for path in re.findall(r"^ +Std(?:Out|Err)=(.+)$", record, re.MULTILINE))
        if state and code:
            statuses.append(Status(state=state[1], reason=state[2], exit_code=code[1], logs=logs))
    if done.returncode or not statuses:
        raise _NoAnswer(done.stderr.strip() or "scontrol shows no state")
    return statuses


def _fill_in(path: str, record: str) -> str:
    """scontrol expands %j in a log's name, but leaves the host, %N, and padded numbers such as %6j."""
    fields = {
        "j": r"\A",
        "A": r"\A\d+ ArrayJobId=|\A",
        "a": r"\A\d+ ArrayJobId=\d+ ArrayTaskId=",
        "N": r"^ +BatchHost=",
    }

    def value(pattern: re.Match[str]) -> str:
        found = re.search(rf"(?:{fields[pattern[2]]})([^\s.]+)", record, re.MULTILINE)
        return found[1].zfill(int(pattern[1] or 0)) if found else pattern[0]

    return re.sub(r"%([0-9]{0,2})([jAaN])", value, path)


def _from_accounting(job_id: str, cluster_flags: Sequence[str]) -> list[Status]:
    """The controller forgets a job some minutes after its end."""
    flags = ["--allocations", "--noheader", "--parsable2", "--format=State,ExitCode", f"--jobs={job_id}"]
    done = _run(["sacct", *cluster_flags, *flags])
    if not (rows := re.findall(r"^(\w+)[^|]*\|([0-9]+:[0-9]+)$", done.stdout, re.MULTILINE)):
        raise distcore.SubmitError(f"neither scontrol nor sacct knows job {job_id}; see its log for how it ended")
    return [Status(state=state, exit_code=code) for state, code in rows]


def _copy_new_output(offsets: dict[str, int]) -> None:
    for path, offset in offsets.items():
        if not os.path.isfile(path):  # not there yet, /dev/null, or on a disk that only the nodes have
            continue
        try:
            log = open(path, "rb")  # noqa: SIM115
        except OSError:
            continue
        with log:
            log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
            while chunk := log.read(1 << 20):
                sys.stdout.buffer.write(chunk)
            offsets[path] = log.tell()
        sys.stdout.buffer.flush()


def _run(
    command: Sequence[str], text: str = "", environ: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=text,
            env=environ,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        hint = "run this on the cluster's login node, or copy the output of --dry-run there"
        raise distcore.SubmitError(f"cannot run {command[0]}: {error.strerror}; {hint}") from None
    except subprocess.TimeoutExpired:
        raise _NoAnswer(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s; see squeue before you retry") from None
