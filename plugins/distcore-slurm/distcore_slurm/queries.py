"""Find out the state of a job: from the controller, or once that has forgotten it, from accounting or its log."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import distcore
from distcore_slurm.logs import ends_in_logs, fill_in_from_record
from distcore_slurm.programs import Cluster, NoAnswer, is_federated
from distcore_slurm.status import Status, overall

#: This keeps sacct's argument far below Linux's limit.
_IDS_PER_QUERY = 2000
_ACCOUNTING_FIELDS = "JobID,NodeList,State,ExitCode,User,WorkDir,JobName"
_ACCOUNTING_ROW = re.compile(r"^([0-9]+)[^|\n]*\|([^|\n]*)\|(\w+)[^|\n]*\|([0-9]+:[0-9]+)\|(.*)$", re.MULTILINE)
#: An array's id, the state and its reason, the user, the folder and the name.
_QUEUE_FORMAT = "%F|%T|%r|%u|%Z|%j"
_QUEUE_ROW = re.compile(r"^([0-9]+)\|(\w+)\|([^|\n]*)\|(.*)$", re.MULTILINE)

#: For each id, the status of each task, and its ``USER|FOLDER|NAME``.
_Rows = dict[str, list[tuple[Status, str]]]


def task_statuses(job: distcore.JobReference) -> list[Status]:
    """The status of the job, or of each task of an array. There is none for a job that nothing remembers."""
    statuses = from_controller(job)[0]
    if statuses is None:
        statuses = _own_rows(job, _from_accounting(Cluster.of(job), [job]))
    return _with_ends_in_logs(job, statuses)


def job_status(job: distcore.JobReference, statuses: Sequence[Status]) -> distcore.JobStatus:
    if statuses:
        return overall(statuses).to_job_status()
    return distcore.JobStatus(state="unknown", reason=forgotten_message(job))


def forgotten_message(job: distcore.JobReference) -> str:
    return f"neither scontrol nor sacct knows job {job.id}, and its log does not say how it ended"


def many_statuses(jobs: Sequence[distcore.JobReference]) -> list[distcore.JobStatus | None]:
    """Ask each cluster's queue and its accounting once. None is for a job that needs a query of its own."""
    by_cluster: defaultdict[Cluster, list[distcore.JobReference]] = defaultdict(list)
    for job in jobs:
        if not is_federated(job):
            by_cluster[Cluster.of(job)].append(job)
    tables: dict[Cluster, tuple[_Rows, _Rows]] = {}
    for cluster, own in by_cluster.items():
        queue = _from_queue(cluster, own)
        if queue is not None:
            tables[cluster] = (queue, _from_accounting(cluster, [job for job in own if job.id not in queue]))

    def status_of(job: distcore.JobReference) -> distcore.JobStatus | None:
        if is_federated(job) or Cluster.of(job) not in tables:
            return None
        queue, accounting = tables[Cluster.of(job)]
        queued = _own_rows(job, queue)
        if queued:
            status = overall(queued)
            return None if status.has_ended else status.to_job_status()  # squeue shows no exit code
        return job_status(job, _with_ends_in_logs(job, _own_rows(job, accounting)))

    return [status_of(job) for job in jobs]


def from_controller(job: distcore.JobReference) -> tuple[list[Status] | None, Cluster]:
    """The job's statuses, and the cluster through which it is reached.

    They are None if the controller has forgotten the id, and an empty list if the id now belongs to another job.
    """
    cluster = Cluster.of(job)
    statuses = _show_job(job, cluster)
    # --clusters sees only that cluster, which hides or revokes its copy of a job that a sibling has started.
    if is_federated(job) and not (statuses and any(status.state != "REVOKED" for status in statuses)):
        cluster = cluster._replace(name=None)
        statuses = _show_job(job, cluster, "--federation")
    return statuses, cluster


def _show_job(job: distcore.JobReference, cluster: Cluster, *flags: str) -> list[Status] | None:
    done = cluster.ask("scontrol", *flags, "show", "job", job.id)
    if "Invalid job id" in done.stderr or done.stdout.startswith("slurm_load_jobs error: Invalid job id"):
        return None
    statuses = []
    for record in re.split(r"^JobId=", done.stdout, flags=re.MULTILINE)[1:]:
        name = record.partition("\n")[0].partition(" JobName=")[2]
        if _is_another_job(job, _field(record, r"UserId=(.+?)\("), _field(record, "WorkDir=(.+)"), name):
            return []
        status = _read_record(record)
        if status:
            statuses.append(status)
    if done.returncode or not statuses:
        raise NoAnswer(done.stderr.strip() or "scontrol shows no state")
    return [status for status in statuses if status.state != "REVOKED"] or statuses


def _read_record(record: str) -> Status | None:
    state = _field(record, r"JobState=(\w+) Reason=")
    exit_code = _field(record, r"Requeue=.* ExitCode=([0-9]+:[0-9]+)")
    if not (state and exit_code):
        return None
    was_requeued = bool(_field(record, r"Requeue=\d Restarts=([1-9])"))
    has_no_nodes = re.search(r"^ +NodeList=(\(null\))?( |$)", record, re.MULTILINE)
    has_run = was_requeued or not (state == "PENDING" or has_no_nodes)
    paths = re.findall(r"^ +Std(?:Out|Err)=(.+)$", record, re.MULTILINE) if has_run else []
    return Status(
        state=state,
        reason=_field(record, r"JobState=\w+ Reason=(\S+)"),
        exit_code=exit_code,
        logs=tuple(fill_in_from_record(path, record) for path in paths),
        has_run=has_run,
    )


def _field(record: str, pattern: str) -> str:
    """A job's name ends the first line and its paths have lines of their own, so neither is mistaken for a field."""
    found = re.search(rf"^ +{pattern}", record, re.MULTILINE)
    return found[1] if found else ""


def _from_queue(cluster: Cluster, jobs: Sequence[distcore.JobReference]) -> _Rows | None:
    """All that the controller remembers of these jobs' users, or None if squeue fails."""
    users = {job.details.get("user", "") for job in jobs}
    scope = [] if "" in users else [f"--user={','.join(sorted(users))}"]
    try:
        done = cluster.ask("squeue", "--noheader", "--all", "--states=all", *scope, f"--format={_QUEUE_FORMAT}")
    except NoAnswer:
        raise
    except distcore.SubmitError:
        return None
    if done.returncode:
        return None
    rows: _Rows = {}
    for job_id, state, reason, identity in _QUEUE_ROW.findall(done.stdout):
        rows.setdefault(job_id, []).append((Status(state=state, reason=reason), identity))
    return rows


def _from_accounting(cluster: Cluster, jobs: Sequence[distcore.JobReference]) -> _Rows:
    flags = ["--allocations", "--noheader", "--parsable2", f"--format={_ACCOUNTING_FIELDS}"]
    if any(map(is_federated, jobs)):
        cluster = cluster._replace(name=None)
        flags.append("--federation")
    ids = list(dict.fromkeys(job.id for job in jobs))
    rows: _Rows = {}
    for start in range(0, len(ids), _IDS_PER_QUERY):
        try:
            output = cluster.ask("sacct", *flags, f"--jobs={','.join(ids[start : start + _IDS_PER_QUERY])}").stdout
        except distcore.SubmitError:  # many clusters have no accounting
            break
        for job_id, nodes, state, exit_code, identity in _ACCOUNTING_ROW.findall(output):
            status = Status(state=state, exit_code=exit_code, has_run=nodes != "None assigned")
            # The controller has forgotten the job, so a row that says it still runs is stale.
            if status.has_ended and state != "REVOKED":
                rows.setdefault(job_id, []).append((status, identity))
    return rows


def _own_rows(job: distcore.JobReference, rows: _Rows) -> list[Status]:
    return [status for status, identity in rows.get(job.id, []) if not _is_another_job(job, *identity.split("|", 2))]


def _with_ends_in_logs(job: distcore.JobReference, statuses: list[Status]) -> list[Status]:
    """The controller forgets an array's tasks one by one, and those may be the ones that failed."""
    if statuses and not ("array" in job.details and all(status.has_ended for status in statuses)):
        return statuses
    return [*statuses, *(Status(state=state, exit_code=f"{code}:0") for state, code in ends_in_logs(job))]


def _is_another_job(job: distcore.JobReference, user: str = "", directory: str = "", name: str = "") -> bool:
    """Slurm reuses ids, and two clusters may share a home folder. One difference is no proof: a job may be renamed."""

    def differs(key: str, value: str) -> bool:
        return bool(value) and value.strip() != job.details.get(key, value).strip()

    return directory != job.details.get("directory") and (differs("user", user) or differs("name", name))
