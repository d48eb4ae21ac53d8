"""Slurm's states of a job, and what they mean to distcore."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import distcore

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("REVOKED", "TIMEOUT"),
}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}


@dataclass(frozen=True, kw_only=True)
class Status:
    """Slurm's state of a job, or of one task of an array."""

    state: str
    #: ``CODE:SIGNAL``
    exit_code: str = "0:0"
    reason: str = "None"
    logs: tuple[str, ...] = ()
    #: False for a job that was never given a node.
    has_run: bool = True

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def code(self) -> int:
        """0 only for a job that completed. A cancelled job may have exited cleanly, but it did not finish."""
        code, signal = map(int, self.exit_code.split(":"))
        if signal:
            code = 128 + signal
        if code % 256:
            return code % 256
        return 0 if self.state == "COMPLETED" else 1

    def to_job_status(self) -> distcore.JobStatus:
        if self.state in _WAITING:
            return distcore.JobStatus(state="pending", reason="" if self.reason == "None" else self.reason)
        if not self.has_ended:
            return distcore.JobStatus(state="running", reason="" if self.state == "RUNNING" else self.state)
        exit_code = self.code if self.has_run else None
        if self.state == "CANCELLED":
            return distcore.JobStatus(state="cancelled", exit_code=exit_code)
        reason = "" if self.state in ("COMPLETED", "FAILED") else self.state
        return distcore.JobStatus(state="failed" if self.code else "succeeded", exit_code=exit_code, reason=reason)


def overall(statuses: Sequence[Status]) -> Status:
    """The status of a whole array: that of a running task, or else a pending task, or else the highest exit code."""
    unfinished = [status for status in statuses if not status.has_ended]
    if unfinished:
        return next((status for status in unfinished if status.state not in _WAITING), unfinished[0])
    return max(statuses, key=lambda status: (status.code, status.state))
