"""What a plugin implements to send a job to a cluster, and to find it there again."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from distcore.errors import SubmitError
from distcore.findings import Finding
from distcore.plan.resolved import Plan

if TYPE_CHECKING:
    from pydantic import BaseModel

    from distcore.interfaces.snapshot import Snapshot


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked job. Each of its nodes runs ``python`` with ``arguments``, and ``config`` in ``DISTCORE_CONFIG``."""

    #: ``--name``, which is one line of any printable text, or else the script's name in lower-case letters, digits
    #: and dashes.
    name: str
    #: Whether the user gave the name. A cluster that needs unique names may add a suffix to a derived one.
    is_named: bool = True
    #: The job's sizes and validated settings.
    plan: Plan
    #: The number of machines.
    nodes: int
    #: The workers on each machine. None leaves the count to the node.
    procs_per_node: int | None
    #: ``-m distcore run``, the launcher's flags, the script and its arguments.
    arguments: tuple[str, ...]
    #: The resolved config as one line of ASCII JSON, without the targets' own sections.
    config: str = field(repr=False)
    #: The file that the nodes must already have. None for a module, a program on PATH, or a script in the snapshot.
    script: str | None = None
    #: The seconds between TERM and KILL, if the user gave ``--grace``.
    grace: float | None = None
    #: The code to deliver to the nodes. ``arguments`` already refers to it, in the target's ``snapshot_folder``.
    snapshot: Snapshot | None = None


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """A job in the cluster's own terms."""

    #: What a dry run prints, and what ``submit`` sends.
    text: str
    #: What the user should know before the job is sent.
    warnings: tuple[Finding, ...] = ()
    #: The job's snapshot, if ``submit`` has to deliver it beside the text.
    snapshot: Snapshot | None = None


@dataclass(frozen=True, kw_only=True)
class JobReference:
    """What identifies a submitted job to its cluster, in any later process."""

    #: What ``Target.submit`` returned.
    id: str
    #: What ``Target.details`` returned.
    details: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """How far a submitted job has got. It prints as its ``state``."""

    #: ``unknown`` means that the cluster has forgotten the job, or cannot say.
    state: Literal["pending", "running", "succeeded", "failed", "cancelled", "unknown"]
    #: Set once the job has ended, unless it never ran. It is 0 only for a job that succeeded.
    exit_code: int | None = None
    #: The cluster's own words, such as why the job is waiting or why it failed.
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return self.state in ("succeeded", "failed", "cancelled")

    def __str__(self) -> str:
        return self.state


class Target(ABC):
    """A cluster that ``distcore submit`` can send jobs to.

    Implement ``render`` and ``submit``, and either ``wait`` or both ``status`` and ``logs``.
    """

    #: What ``--to`` takes, and the name of the target's section in a config.
    name: ClassVar[str]
    #: The model of the config section that has this target's name.
    Options: ClassVar[type[BaseModel] | None] = None
    #: The most that a snapshot's files may add up to. With 0, ``--snapshot`` is refused.
    max_snapshot_bytes: ClassVar[int] = 0
    #: Patterns for the names of files that the cluster writes beside the code, such as logs. Snapshots omit them.
    output_files: ClassVar[tuple[str, ...]] = ()
    #: Whether logs outlive their job. If not, distcore keeps a copy when it cancels the job or sees it end.
    keeps_logs: ClassVar[bool] = True
    #: How a job gets a secret on this cluster without holding it, for the error that refuses one.
    secret_hint: ClassVar[str] = "have the cluster set a variable where the ranks run, and read it in the script"

    def __init__(self, options: Any = None) -> None:
        #: The target's section, as an instance of ``Options``.
        self.options = options

    def check(self, plan: Plan) -> Iterable[Finding]:
        """What this cluster cannot do with the plan. It runs whenever the config has this target's section."""
        return []

    def check_submission(self, job: Job) -> Iterable[Finding]:
        """What is wrong on this machine, such as a missing script. In a dry run, errors become warnings."""
        return []

    def snapshot_folder(self, snapshot: Snapshot) -> str:
        """The absolute path at which the nodes will find the snapshot. Needed if ``max_snapshot_bytes`` is set."""
        raise SubmitError(f"the target {self.name!r} cannot deliver a snapshot")

    @abstractmethod
    def render(self, job: Job) -> Rendered:
        """Describe the job without sending or writing anything. Raise ConfigError for what the cluster would refuse."""

    @abstractmethod
    def submit(self, rendered: Rendered) -> str:
        """Send the job, and return its id. Raise SubmitError if the cluster does not accept it."""

    def wait(self, job_id: str) -> int:
        """Print the job's output until it ends; return its exit code. The default uses ``logs`` and ``status``."""
        job = JobReference(id=job_id, details=self.details(job_id))
        try:
            for text in self.logs(job, follow=True):
                print(text, end="", flush=True)
        except SubmitError as error:
            if not self.status(job).has_ended:
                raise
            print(f"distcore: warning: {error}", file=sys.stderr)
        status = self.status(job)
        if not status.has_ended:
            raise SubmitError(f"cannot tell how job {job_id} ended: {status.reason}")
        if status.state != "succeeded":
            print(f"distcore: job {job_id} {status.state}: {status.reason or 'no reason given'}", file=sys.stderr)
            return status.exit_code or 1
        return status.exit_code or 0

    def commands(self, job_id: str) -> Mapping[str, str]:
        """The cluster's own commands for ``status``, ``logs`` and ``cancel``."""
        return {}

    def details(self, job_id: str) -> Mapping[str, str]:
        """What another shell needs to find the job that was just submitted. It is stored, so it holds no secret."""
        return {}

    def status(self, job: JobReference) -> JobStatus:
        """The job's state now. Raise SubmitError if the cluster cannot be reached. It may be called from a thread."""
        return JobStatus(state="unknown", reason=self._not_implemented("status", job))

    @classmethod
    def statuses(cls, jobs: Sequence[JobReference]) -> Sequence[JobStatus | None]:
        """The states of many jobs, if the cluster can tell them in a few requests. None leaves one to ``status``."""
        return [None] * len(jobs)

    def logs(self, job: JobReference, follow: bool = False) -> Iterable[str]:
        """The job's output from its start, in pieces. With ``follow``, go on until the job has ended."""
        raise SubmitError(self._not_implemented("logs", job))

    def logs_of_node(self, job: JobReference, node: int, follow: bool = False) -> Iterable[str]:
        """Like ``logs``, but it includes that node's output. Override it if ``logs`` has only some nodes' output."""
        return self.logs(job, follow)

    def cancel(self, job: JobReference) -> None:
        """Ask the cluster to end the job."""
        raise SubmitError(self._not_implemented("cancel", job))

    def _not_implemented(self, action: str, job: JobReference) -> str:
        command = self.commands(job.id).get(action)
        return f"the target {self.name!r} does not implement {action}" + (f"; run: {command}" if command else "")
