"""The private parts of ``torch.distributed`` that the process group needs. Importing this imports torch.

torch has no public way to read its flight recorder inside the process, nor, in older versions, to change the timeout of
a group that a DeviceMesh has made. Each function is looked up by name, so a version without it degrades as described.
"""

from __future__ import annotations

import json
import re
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C import _distributed_c10d

#: The recorders of gloo and of NCCL. A build that lacks one reports nothing about that library's collectives.
_RECORDERS = [
    getattr(_distributed_c10d, name)
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    if hasattr(_distributed_c10d, name)
]
_SECONDS_BEFORE_READING_ENTRIES = 1.0
_SEND_OR_RECEIVE = re.compile(r"\w+:(send|recv)")


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)


class FlightRecorder:
    """Reports which collective this rank has begun and not finished.

    The recorder's counters are cheap to read. They name no operation, though, and they lag when collectives finish out
    of order. Its entries are exact and cost a millisecond, so they are read only once the counters have stood still.
    """

    def __init__(self) -> None:
        self._counted: str | None = None
        self._counted_since = 0.0

    def pending_collective(self) -> str | None:
        counted = _pending_by_counters()
        if counted != self._counted:
            self._counted = counted
            self._counted_since = time.monotonic()
        if counted and time.monotonic() - self._counted_since > _SECONDS_BEFORE_READING_ENTRIES:
            return _pending_by_entries()
        return counted

    def count_finished(self) -> int:
        """A number that changes whenever a collective of any group finishes."""
        groups = [json.loads(dump(includeCollectives=False)).get("pg_status", {}) for dump in _RECORDERS]
        return sum(int(status["last_completed_collective"]) for statuses in groups for status in statuses.values())


def _pending_by_counters() -> str | None:
    for dump in _RECORDERS:
        for group, status in json.loads(dump(includeCollectives=False)).get("pg_status", {}).items():
            begun = int(status["last_enqueued_collective"])
            finished = int(status["last_completed_collective"])
            if begun > finished:
                return f"collective {begun} of group {group}"
    return None


def _pending_by_entries() -> str | None:
    for dump in _RECORDERS:
        entries = json.loads(dump(includeCollectives=True, onlyActive=True)).get("entries", ())
        unfinished = [entry for entry in entries if not entry.get("retired")]
        # The sends of a batch are never retired, only the entry for the whole batch is (pytorch/pytorch#137969). So
        # a send is named only if nothing else is unfinished, and then the latest.
        collectives = [entry for entry in unfinished if not _SEND_OR_RECEIVE.match(entry["profiling_name"])]
        if unfinished:
            entry = collectives[0] if collectives else unfinished[-1]
            return f"{entry['profiling_name']} (collective {entry['collective_seq_id']} of its group)"
    return None
