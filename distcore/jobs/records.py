"""The records of submitted jobs. Each is a JSON file of its own, so that submitting needs no lock."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from distcore.errors import SubmitError
from distcore.interfaces.target import JobStatus

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """What was submitted. Whatever looks like a credential has been masked."""

    id: str
    target: str
    name: str
    #: In ISO 8601, with the time zone.
    submitted_at: str
    directory: str
    command: list[object]
    config: Mapping[str, object]
    #: ``commit`` and ``dirty``, if the code is in a repository.
    git: Mapping[str, object] | None
    #: ``id``, ``root`` and ``folder``, if the code was frozen.
    snapshot: Mapping[str, str] | None
    #: What the target needs to find the job.
    details: Mapping[str, str]
    #: How the job ended, once that has been seen. The cluster may forget it.
    outcome: JobStatus | None = None


def records_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "distcore", "jobs")


def new_record_path(job_id: str) -> Path:
    """Clusters reuse ids, so the name starts with the time. An id may hold any character, so it is hashed."""
    return records_folder() / f"{time.time_ns():020}-{_id_hash(job_id)}.json"


def save(path: Path, record: Record) -> None:
    values = {"version": FORMAT_VERSION, **vars(record), "outcome": record.outcome and asdict(record.outcome)}
    write_privately(path, [json.dumps(values, indent=2, default=str), "\n"])


def write_privately(path: Path, pieces: Iterable[str]) -> None:
    """Replace the file in one atomic step. Only this user can read the new file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(pieces)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def load(path: Path) -> Record:
    try:
        values = json.loads(path.read_bytes())
        if values["version"] != FORMAT_VERSION:
            raise SubmitError(f"the record {path} has format version {values['version']}; upgrade distcore to read it")
        known = {field.name: values[field.name] for field in fields(Record)}
        known["outcome"] = known["outcome"] and JobStatus(**known["outcome"])
        return Record(**known)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SubmitError(f"cannot read the record {path} ({type(error).__name__}: {error}); delete it") from None


def find(job_id: str) -> tuple[Path, Record]:
    """The newest record with this id."""
    paths = sorted(records_folder().glob(f"*-{_id_hash(job_id)}.json"))
    if not paths:
        raise SubmitError(f"{records_folder()} has no record of a job {job_id!r}; `distcore jobs` lists the ids")
    return paths[-1], load(paths[-1])


def load_all(last: int | None, warn: Callable[[str], None]) -> Iterator[tuple[Path, Record]]:
    """The records from oldest to newest. An unreadable record is skipped, with a warning."""
    for path in sorted(records_folder().glob("*.json"))[-last if last else 0 :]:
        try:
            yield path, load(path)
        except SubmitError as error:
            warn(str(error))


def _id_hash(job_id: str) -> str:
    return hashlib.sha256(os.fsencode(job_id)).hexdigest()[:16]
