"""Find a job's log files, read them as they grow, and tell from them how a job ended once Slurm has forgotten it."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator

import distcore

_TAIL_BYTES = 256 * 1024
_PLACEHOLDER = re.compile(r"%([0-9]{0,2})(.)")
#: Why slurmstepd says that it stopped a job, and the state that this stands for.
_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}


class LogReader:
    """Reads what some log files have gained since it last read them."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}

    def add(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._offsets.setdefault(os.path.realpath(path), 0)

    def unreadable(self) -> list[str]:
        return [path for path in self._offsets if not os.access(path, os.R_OK)]

    def read_new(self) -> Iterator[bytes]:
        for path, offset in self._offsets.items():
            # A log may not exist yet, may be /dev/null, or may be on a disk that only the nodes have.
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                continue
            with open(path, "rb") as log:
                log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
                while chunk := log.read(1 << 20):
                    yield chunk
                self._offsets[path] = log.tell()


def fill_in_from_record(path: str, record: str) -> str:
    """scontrol expands %j in a log's name, but not the host, %N, nor padded numbers such as %6j."""
    prefixes = {
        "j": r"\A",
        "A": r"\A\d+ ArrayJobId=|\A",
        "a": r"\A\d+ ArrayJobId=\d+ ArrayTaskId=",
        "N": r"^ +BatchHost=",
    }

    def value(placeholder: re.Match[str]) -> str:
        found = re.search(rf"(?:{prefixes[placeholder[2]]})([^\s.]+)", record, re.MULTILINE)
        return found[1].zfill(int(placeholder[1] or 0)) if found else placeholder[0]

    return re.sub(r"%([0-9]{0,2})([jAaN])", value, path)


def find_logs(job: distcore.JobReference) -> list[str]:
    """The files that match the job's ``--output`` and ``--error``, found without the controller."""
    if "directory" not in job.details:
        return []
    is_array = "array" in job.details
    patterns = [job.details.get("output", "slurm-%A_%a.out" if is_array else "slurm-%j.out"), job.details.get("error")]
    values = {"A": job.id, "x": job.details["name"], "u": job.details["user"], "%": "%"}
    values |= {} if is_array else {"j": job.id}

    def expand(placeholder: re.Match[str]) -> str:
        width = int(placeholder[1] or 0) if placeholder[2] in "Aj" else 0
        return glob.escape(values[placeholder[2]].zfill(width)) if placeholder[2] in values else "*"

    paths = []
    for pattern in filter(None, patterns):
        expanded = os.path.join(glob.escape(job.details["directory"]), _PLACEHOLDER.sub(expand, glob.escape(pattern)))
        matches = sorted(filter(os.path.isfile, glob.glob(expanded)), key=lambda path: (len(path), path))
        has_the_id = re.search(rf"%[0-9]*[A{'' if is_array else 'j'}]", pattern)
        paths += [path for path in matches if has_the_id or not _is_another_jobs(job, _tail(path))]
    return list(dict.fromkeys(paths))


def ends_in_logs(job: distcore.JobReference) -> list[tuple[str, int]]:
    """The state and exit code in each log that has them."""
    ends = [_end_in(job, _tail(path)) for path in find_logs(job)]
    return [end for end in ends if end]


def _end_in(job: distcore.JobReference, tail: str) -> tuple[str, int] | None:
    # The first line is written by our batch script, and the second by slurmstepd.
    exits = re.findall(rf"distcore: job {job.id}(?:_\d+)? ended with exit code (\d+)( after SIGTERM)?$", tail, re.M)
    task_id = r"\d+" if "array" in job.details else job.id
    stops = re.findall(
        rf"\*\*\* JOB {task_id} ON \S+ CANCELLED AT \S+(?: DUE (?:TO|to) ([^,*]+?))?(?:,.*)? \*\*\*", tail
    )
    code = int(exits[-1][0]) if exits else 0
    was_terminated = not exits or bool(exits[-1][1])
    cause = stops[-1] if stops else None
    # After any of these, the job may have been requeued and have run to its end.
    is_final = cause is not None and cause not in ("JOB REQUEUE", "PREEMPTION", "NODE FAILURE")
    if exits and not (was_terminated or is_final):
        return "FAILED" if code else "COMPLETED", code
    if cause == "JOB REQUEUE" or not (exits or stops):
        return None
    return _CAUSES.get(cause or "", "CANCELLED"), code


def _is_another_jobs(job: distcore.JobReference, tail: str) -> bool:
    ids = re.findall(r"distcore: job (\d+)(?:_\d+)? ended with exit code", tail)
    return job.id not in ids and (bool(ids) or "array" in job.details)


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0))
            return log.read().decode(errors="replace")
    except OSError:
        return ""
