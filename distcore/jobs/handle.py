"""The handle of a submitted job."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from distcore.errors import PluginError, SubmitError
from distcore.interfaces.first_party import not_found_hint
from distcore.interfaces.registry import get_registry
from distcore.interfaces.target import JobReference, JobStatus, Target
from distcore.jobs import records
from distcore.jobs.log_filters import Tail, lines_of_rank

#: How long the cluster may be unreachable, as when its controller restarts, before ``wait`` gives up.
_OUTAGE_SECONDS = 600
_LONGEST_POLL_SECONDS = 15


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
        return self._note(self._target.status(self._reference))

    def logs(self, follow: bool = False, *, tail: int | None = None, rank: int | None = None) -> str:
        """Return the job's output so far.

        Args:
            follow: Print it as it grows, and return it when the job ends.
            tail: Start with this many of the last lines.
            rank: Keep only this rank's lines.
        """
        pieces = []
        for piece in self._stream_logs(follow, tail, rank):
            pieces.append(piece)
            if follow:
                print(piece, end="", flush=True)
        return "".join(pieces)

    def cancel(self) -> bool:
        """Ask the cluster to end the job. Return False if it had already ended."""
        status = self.status()
        if status.has_ended:
            return False
        self._keep_logs()
        self._target.cancel(self._reference)
        exit_code = None if status.state == "pending" else 128 + 15
        self._remember(JobStatus(state="cancelled", exit_code=exit_code))
        return True

    def wait(self, timeout: float | None = None) -> int:
        """Wait quietly for the job to end, and return its exit code, or 1 if it never ran.

        Args:
            timeout: The seconds after which TimeoutError is raised.
        """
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
            if status.state == "succeeded":
                return 0
            if status.has_ended:
                return status.exit_code or 1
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

    def _note(self, status: JobStatus) -> JobStatus:
        """Bring the record up to date with what the cluster has said, and return what is now known."""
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

    def _follow(self) -> int:
        """Have the target print the job's output until it ends."""
        code = self._target.wait(self.id)
        with contextlib.suppress(SubmitError):
            self.status()
        if self._record.outcome is None:
            self._remember(JobStatus(state="failed" if code else "succeeded", exit_code=code))
        return code

    def _stream_logs(self, follow: bool, tail: int | None, rank: int | None) -> Iterator[str]:
        def read(follow: bool) -> Iterable[str]:
            return self._output(follow) if rank is None else self._output_of_rank(rank, follow)

        if tail is None:
            yield from read(follow)
            return
        so_far = Tail(read(False), tail)
        yield so_far.text
        if follow:
            yield from so_far.after(read(True))

    def _output_of_rank(self, rank: int, follow: bool) -> Iterator[str]:
        resources = self._record.config.get("resources", {})
        nodes = resources.get("nodes") or 1
        workers = resources.get("procs_per_node")
        may_be_alone = nodes == 1 and workers in (None, 1)  # the only process of a job has no prefix
        if workers and rank >= nodes * workers:
            raise SubmitError(f"job {self.id} has no rank {rank}; its ranks are 0 to {nodes * workers - 1}")
        if "--no-prefix" in self._record.command and not may_be_alone:
            raise SubmitError(f"job {self.id} was submitted with --no-prefix, so its lines do not show their ranks")
        node = rank // workers if workers else self._find_node_of(rank, nodes)
        return lines_of_rank(self._output(follow, node), rank, keep_unmarked=may_be_alone and rank == 0)

    def _find_node_of(self, rank: int, nodes: int) -> int:
        """Where each node chose its own number of workers, only the logs say which node has a rank."""
        if type(self._target).logs_of_node is Target.logs_of_node or rank == 0:
            return 0
        for node in range(nodes):
            if any(lines_of_rank(self._output(False, node), rank, keep_unmarked=False)):
                return node
        if nodes > 1:
            raise SubmitError(f"no node of job {self.id} has a line from rank {rank} yet")
        return 0

    def _output(self, follow: bool, node: int = 0) -> Iterator[str]:
        """The cluster's log, or else the copy that was kept of the first node's."""
        has_output = False
        copy = self._path.with_suffix(".log")
        try:
            for piece in self._target.logs_of_node(self._reference, node, follow):
                has_output = True
                yield piece
        except SubmitError:
            if has_output or node or not copy.exists():
                raise
            with open(copy, encoding="utf-8", newline="") as file:
                yield from iter(lambda: file.read(1 << 20), "")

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
    """The handle of a job that this user submitted earlier, from any process. Raises SubmitError if there is none.

    Args:
        job_id: The job's id, or its name. Of several jobs with that name, it is the newest.
    """
    return SubmittedJob(*records.find(str(job_id))[-1])


def find_target(name: str) -> type[Target]:
    plugins = get_registry()
    target_class: type[Target] | None = plugins.find("targets", name)
    if target_class is None:
        raise PluginError(f"there is no target {name!r}; {not_found_hint(plugins, 'targets', name)}")
    return target_class
