"""Ask for the states of many jobs, in as few requests as their targets allow."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from distcore.errors import DistcoreError, SubmitError
from distcore.interfaces.target import JobStatus
from distcore.jobs import records
from distcore.jobs.handle import SubmittedJob, find_target

#: A listing stops asking a target once its failed requests have taken this long in all.
_MAX_SECONDS_LOST = 20


def statuses_of(jobs: Sequence[SubmittedJob]) -> list[JobStatus]:
    """The status of each job. A job whose end is recorded is not queried, and a failed query means ``unknown``."""
    statuses: dict[SubmittedJob, JobStatus] = {}
    unsettled: defaultdict[str, list[SubmittedJob]] = defaultdict(list)
    for job in jobs:
        if job._record.outcome is None:
            unsettled[job._record.target].append(job)
        else:
            statuses[job] = job._record.outcome
    for target, own in unsettled.items():
        statuses |= _TargetQuery(target).statuses(own)
    return [statuses[job] for job in jobs]


def job_to_cancel(id_or_name: str) -> SubmittedJob:
    """The job with this id, or the one with this name that has not ended. Raises SubmitError if several have not."""
    jobs = [SubmittedJob(path, record) for path, record in records.find(id_or_name)]
    if len(jobs) == 1:
        return jobs[0]
    statuses = statuses_of(jobs)
    active = [job for job, status in zip(jobs, statuses, strict=True) if status.state in ("pending", "running")]
    if len(active) > 1:
        ids = " ".join(job.id for job in active[:20])
        raise SubmitError(f"{len(active)} unfinished jobs are named {id_or_name!r}; cancel them by id: {ids}")
    return active[0] if active else jobs[-1]


class _TargetQuery:
    """One listing's requests to one target. Whatever its plugin raises must not hide the other jobs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seconds_lost = 0.0
        self._last_error = ""

    def statuses(self, jobs: Sequence[SubmittedJob]) -> dict[SubmittedJob, JobStatus]:
        try:
            target = find_target(self._name)
            if target.Options:
                target.Options.model_rebuild()  # before several threads need it at once
            answers = dict(zip(jobs, target.statuses([job._reference for job in jobs]), strict=True))
        except Exception as error:
            return dict.fromkeys(jobs, JobStatus(state="unknown", reason=_describe(error)))
        with ThreadPoolExecutor(4) as pool:
            return dict(zip(jobs, pool.map(self._status, answers, answers.values()), strict=True))

    def _status(self, job: SubmittedJob, answer: JobStatus | None) -> JobStatus:
        if answer is not None and not answer.has_ended:
            return answer
        if answer is None and self._seconds_lost >= _MAX_SECONDS_LOST:
            return JobStatus(state="unknown", reason=self._last_error)
        started = time.monotonic()
        try:
            return job.status() if answer is None else job._note(answer)
        except Exception as error:
            self._last_error = _describe(error)
            self._seconds_lost += time.monotonic() - started
            return JobStatus(state="unknown", reason=_describe(error))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
