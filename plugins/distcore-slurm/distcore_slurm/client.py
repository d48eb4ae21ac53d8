"""Submit, follow and cancel a job through Slurm's own programs."""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence

import distcore
from distcore_slurm.logs import LogReader, find_logs
from distcore_slurm.programs import NoAnswer, run
from distcore_slurm.queries import forgotten_message, from_controller, task_statuses
from distcore_slurm.status import Status, overall

#: How long the controller may be unreachable, as when it restarts, before following a job is given up.
_OUTAGE_SECONDS = 600
_LONGEST_POLL_SECONDS = 10
#: These variables say how to reach Slurm. Inside a job, the other SLURM_ variables describe that job.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def sbatch(script: str, directives: Sequence[str]) -> tuple[str, str]:
    """Return the new job's id, and its cluster if sbatch names one."""
    hidden = ["SBATCH_WAIT"]
    if "SLURM_JOB_ID" in os.environ:  # the new job's srun would take this job's memory and CPU masks as its options
        hidden += [name for name in os.environ if name.startswith("SLURM_") and name not in _CLIENT_VARIABLES]
    # Variables such as SBATCH_PARTITION override a script's directives, and only the command line overrides them.
    done = run(["sbatch", "--parsable", *directives], dict.fromkeys(hidden), script)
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
    return run([*command, "config"], {}).stdout, run([*command, "partition"], {}).stdout


def cancel(job: distcore.JobReference) -> None:
    statuses, cluster = from_controller(job)
    if not statuses:  # scancel would say nothing, or end another job that now has this id
        raise distcore.SubmitError(f"Slurm no longer knows job {job.id}, so there is nothing to cancel")
    done = cluster.ask("scancel", job.id)
    if done.returncode:
        raise distcore.SubmitError(f"scancel did not cancel job {job.id}: {done.stderr.strip()}")


def log_so_far(job: distcore.JobReference) -> Iterator[bytes]:
    try:
        statuses = task_statuses(job)
    except distcore.SubmitError:  # the files can be read without the controller
        statuses = []
    paths = log_paths(job, statuses)
    is_active = statuses and not overall(statuses).has_ended
    if not (is_active or any(map(os.path.isfile, paths))):
        where = paths[0] if paths else f"in {job.details.get('directory', 'its folder')}"
        raise distcore.SubmitError(
            f"there is no log of job {job.id} ({where}); the job never started, or the file is gone or not shared"
        )
    reader = LogReader()
    reader.add(paths)
    yield from reader.read_new()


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
        status = overall(statuses) if statuses else None
        if status is not None:
            yield status
        if status is None or status.has_ended:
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
    if status is None or not status.has_ended:
        raise distcore.SubmitError(forgotten_message(job))
    return status.code
