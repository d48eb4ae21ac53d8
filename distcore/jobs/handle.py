"""The handle of a submitted job."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from distcore.errors import DistcoreError, PluginError, SubmitError
from distcore.interfaces.first_party import not_found_hint
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import JobReference, JobStatus, Target
from distcore.jobs import records

#: How long the cluster may be unreachable, as when its controller restarts, before ``wait`` gives up.
_OUTAGE_SECONDS = 600
_LONGEST_POLL_SECONDS = 15
#: A listing stops asking a target once its failed requests have taken this long in all.
_MAX_SECONDS_LOST = 20


class SubmittedJob:
    """A job that a cluster has accepted. ``distcore.submit`` and ``distcore.find_job`` return one."""

    def __init__(self, path: Path, record: records.Record, target: Target | None = None) -> None:
        self._path = path
        self._record = record
        self._known_target = target
        self._reference = JobReference(id=record.id, details=record.details)

    @property
    def id(self) -> str:
        """The cluster's id for the job, which ``distcore logs`` and ``distcore cancel`` take."""
        return self._record.id

    @property
    def name(self) -> str:
        """The name that the job was given, or else the script's."""
        return self._record.name

    def status(self) -> JobStatus:
        """Ask the cluster. If it has forgotten the job, return the end that was last seen, or else ``unknown``."""
        status = self._target.status(self._reference)
        if status.state == "unknown":
            with contextlib.suppress(SubmitError):
                self._record = records.load(self._path)  # another shell may have cancelled the job
            return self._record.outcome or status
        if status.has_ended and status != self._record.outcome:
            self._keep_logs()
            self._remember(status)
        elif not status.has_ended and self._record.outcome and self._record.outcome.state != "cancelled":
            self._remember(None)  # the job has been requeued
        return status

    def logs(self, follow: bool = False) -> str:
        """Return the job's output so far. With ``follow``, print it as it grows, and return it when the job ends."""
        pieces = []
        for piece in self._stream_logs(follow):
            pieces.append(piece)
            if follow:
                print(piece, end="", flush=True)
        return "".join(pieces)

    def cancel(self) -> bool:
        """Ask the cluster to end the job. Return False if it had already ended."""
        if self.status().has_ended:
            return False
        self._keep_logs()
        self._target.cancel(self._reference)
        self._remember(JobStatus(state="cancelled", exit_code=128 + 15))
        return True

    def wait(self, timeout: float | None = None) -> int:
        """Wait quietly for the job to end, and return its exit code. Raise TimeoutError after ``timeout`` seconds."""
        if type(self._target).status is Target.status:
            if timeout is not None:
                raise SubmitError(f"the target {self._record.target!r} has no status to poll, so it takes no timeout")
            return self._follow()
        pause = 0.25
        started = time.monotonic()
        last_answer = started
        while True:
            try:
                status = self.status()
                last_answer = time.monotonic()
            except SubmitError as error:
                if time.monotonic() - last_answer > _OUTAGE_SECONDS or last_answer == started:
                    raise SubmitError(f"lost track of job {self.id}, which may still run: {error}") from None
            if status.has_ended:
                return status.exit_code or int(status.state != "succeeded")
            if status.state == "unknown":
                raise SubmitError(f"cannot tell how job {self.id} ended: {status.reason}")
            remaining = pause if timeout is None else started + timeout - time.monotonic()
            if remaining <= 0:
                raise TimeoutError(f"job {self.id} is still {status} after {timeout:g} s")
            time.sleep(min(pause, remaining))
            pause = min(pause * 1.2, _LONGEST_POLL_SECONDS)

    def __repr__(self) -> str:
        return f"<SubmittedJob {self.id} ({self.name}) on {self._record.target}>"

    @property
    def _target(self) -> Target:
        if self._known_target is None:
            target_class = find_target(self._record.target)
            model = target_class.Options
            section = self._record.config.get(self._record.target) or {}
            try:
                self._known_target = target_class(model and model.model_validate(section))
            except ValueError:  # the plugin's options have changed since, and the details may be enough
                self._known_target = target_class(model and model.model_construct())
        return self._known_target

    def _follow(self) -> int:
        """Have the target print the job's output until it ends."""
        code = self._target.wait(self.id)
        with contextlib.suppress(SubmitError):
            self.status()
        if self._record.outcome is None:
            self._remember(JobStatus(state="failed" if code else "succeeded", exit_code=code))
        return code

    def _stream_logs(self, follow: bool) -> Iterator[str]:
        has_output = False
        copy = self._path.with_suffix(".log")
        try:
            for piece in self._target.logs(self._reference, follow):
                has_output = True
                yield piece
        except SubmitError:
            if has_output or not copy.exists():
                raise
            with open(copy, encoding="utf-8", newline="") as file:
                yield from file

    def _keep_logs(self) -> None:
        if not self._target.keeps_logs:
            with contextlib.suppress(SubmitError, OSError):  # the job may never have started
                records.write_privately(self._path.with_suffix(".log"), self._target.logs(self._reference))

    def _remember(self, outcome: JobStatus | None) -> None:
        self._record = replace(self._record, outcome=outcome)
        try:
            records.save(self._path, self._record)
        except OSError as error:
            print(f"distcore: warning: cannot record the end of job {self.id}: {error}", file=sys.stderr)


def find_job(job_id: str) -> SubmittedJob:
    """The handle of a job that this user submitted earlier, from any process. Raises SubmitError for an unknown id."""
    return SubmittedJob(*records.find(str(job_id))[-1])


def find_target(name: str) -> type[Target]:
    plugins = get_registry()
    target_class: type[Target] | None = plugins.find("targets", name)
    if target_class is None:
        raise PluginError(f"there is no target {name!r}; {not_found_hint(plugins, 'targets', name)}")
    return target_class


def statuses_of(jobs: Sequence[tuple[Path, records.Record]]) -> list[JobStatus]:
    """The status of each job. A job whose end is recorded is not queried, and a failed query means ``unknown``."""
    seconds_lost: dict[str, float] = defaultdict(float)
    last_errors: dict[str, str] = {}

    def status_of(job: tuple[Path, records.Record]) -> JobStatus:
        record = job[1]
        started = time.monotonic()
        if record.outcome is not None:
            return record.outcome
        if seconds_lost[record.target] < _MAX_SECONDS_LOST:
            try:
                return SubmittedJob(*job).status()
            except Exception as error:
                is_expected = isinstance(error, DistcoreError)
                last_errors[record.target] = str(error) if is_expected else f"{type(error).__name__}: {error}"
                seconds_lost[record.target] += time.monotonic() - started
        return JobStatus(state="unknown", reason=last_errors[record.target])

    for name in {record.target for _, record in jobs if record.outcome is None}:
        with contextlib.suppress(DistcoreError):  # load the plugins and their models before the threads need them
            if model := find_target(name).Options:
                model.model_rebuild()
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(status_of, jobs))
