"""The records of submitted jobs. Each is a JSON file of its own, so that submitting needs no lock."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from distcore.errors import SubmitError
from distcore.interfaces.target import JobStatus

#: It changes only when an older release would misread a record. A new field does not change it.
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record:
    """What was submitted. Whatever looks like a credential has been masked.

    Every field but the first two needs a default, which a record from before that field existed then gets.
    """

    id: str
    target: str
    name: str = ""
    #: In ISO 8601, with the time zone.
    submitted_at: str = ""
    directory: str = ""
    command: list[object] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)
    #: ``commit`` and ``dirty``, if the code is in a repository.
    git: Mapping[str, object] | None = None
    #: ``id``, ``root`` and ``folder``, if the code was frozen.
    snapshot: Mapping[str, str] | None = None
    #: What the target needs to find the job.
    details: Mapping[str, str] = field(default_factory=dict)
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
    """Read a record. A field that it lacks gets its default, and one that this release lacks is ignored."""
    try:
        values = json.loads(path.read_bytes())
        if values["version"] != FORMAT_VERSION:
            raise SubmitError(f"the record {path} has format version {values['version']}; upgrade distcore to read it")
        if values.get("outcome") is not None:
            values["outcome"] = JobStatus(**_fields_of(JobStatus, values["outcome"]))
        record = Record(**_fields_of(Record, values))
        _check_types(record)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise SubmitError(f"cannot read the record {path} ({type(error).__name__}: {error}); delete it") from None
    return record


def _fields_of(kind: type[Record | JobStatus], values: Mapping[str, Any]) -> dict[str, Any]:
    return {known.name: values[known.name] for known in fields(kind) if known.name in values}


def _check_types(record: Record) -> None:
    """A record that was edited by hand must not break a listing of all the others."""
    if not (isinstance(record.config, dict) and isinstance(record.details, dict) and isinstance(record.command, list)):
        raise TypeError("config and details must be mappings, and command a list")
    texts = [record.id, record.target, record.name, record.submitted_at, *record.details.values()]
    if record.outcome is not None:
        texts += [record.outcome.state, record.outcome.reason]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a field that holds text has another type")


def find(id_or_name: str) -> list[tuple[Path, Record]]:
    """The newest record with this id, or else all records with this name, from oldest to newest."""
    paths = sorted(records_folder().glob(f"*-{_id_hash(id_or_name)}.json"))
    if paths:
        return [(paths[-1], load(paths[-1]))]
    named = [(path, record) for path, record in load_all(None, lambda message: None) if record.name == id_or_name]
    if not named:
        raise SubmitError(f"{records_folder()} has no record of a job {id_or_name!r}; `distcore jobs` lists them")
    return named


def load_all(last: int | None, warn: Callable[[str], None]) -> Iterator[tuple[Path, Record]]:
    """The records from oldest to newest, or only the ``last`` ones. An unreadable one is skipped, with a warning."""
    paths = sorted(filter(Path.is_file, records_folder().glob("*.json")))
    if last is not None:
        paths = paths[-last:]
    for path in paths:
        try:
            yield path, load(path)
        except SubmitError as error:
            warn(str(error))


def _id_hash(job_id: str) -> str:
    return hashlib.sha256(os.fsencode(job_id)).hexdigest()[:16]
