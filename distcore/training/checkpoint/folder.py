"""A checkpoint's folder, as the main rank sees and changes it.

::

    checkpoint.json           the format's version, the newest save's manifest, and the names of the older kept saves
    save-STEP-XXXXXXXX/
        save.json             this save's manifest, with a checksum of every file
        state/                model and optimizer, in the framework's own format
        rank-N.pt             that rank's random state, data position and extra, and the loop's own state

A save has one marker file, whose name is its condition: ``writing``, then ``save.json``, then ``deleting``. Each change
is a rename, so of two jobs that try to finish and to delete the same save, only one succeeds. A folder with no marker
is not ours and is never deleted. Version 1 had no markers and no checksums, and kept only the save that
checkpoint.json names.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.checkpoint.checksums import flush

VERSION = 2
INDEX = "checkpoint.json"
MANIFEST = "save.json"
WRITING = "writing"
_DELETING = "deleting"
_SAVE_NAME = re.compile(r"save-[0-9]+-[0-9a-f]{8}")
_FIELDS = {
    "version": int,
    "folder": str,
    "backend": str,
    "steps": int,
    "world_size": int,
    "parallel": dict,
    "layout": dict,
}


class DamagedSave(DistcoreError):
    """A save cannot be trusted, and an older one may be used in its place."""


@dataclass(frozen=True)
class Save:
    """A finished save."""

    folder: Path
    manifest: Mapping[str, Any]


def read_index(path: Path) -> dict[str, Any] | None:
    try:
        index = _parse(path / INDEX)
    except FileNotFoundError:
        return None
    if index is None or not all(
        isinstance(name, str) and _SAVE_NAME.fullmatch(name) for name in index.get("older", [])
    ):
        fix = "delete it to use the newest whole save" if finished_saves(path) else "use another folder"
        raise DistcoreError(f"its {INDEX} is damaged, or another program's; {fix}")
    return index


def read_manifest(folder: Path, index: Mapping[str, Any] | None = None) -> Save:
    if index and index["version"] == 1 and index["folder"] == folder.name:
        return Save(folder, index)
    try:
        manifest = _parse(folder / MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedSave(f"{MANIFEST} is missing") from None
    if manifest is None or manifest.pop("checksum", None) != _checksum_of(manifest):
        raise DamagedSave(f"{MANIFEST} does not match its checksum")
    return Save(folder, manifest)


def _parse(file: Path) -> dict[str, Any] | None:
    try:
        data = json.loads(file.read_bytes())
    except ValueError:
        return None
    if not isinstance(data, dict):
        return None
    if isinstance(data.get("version"), int) and not 1 <= data["version"] <= VERSION:
        raise DistcoreError(f"its format has version {data['version']}, and this is {VERSION}; upgrade distcore")
    is_whole = all(isinstance(data.get(key), kind) for key, kind in _FIELDS.items())
    return data if is_whole and _SAVE_NAME.fullmatch(data["folder"]) else None


def _checksum_of(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _save_folders(path: Path) -> list[Path]:
    entries = sorted(path.iterdir()) if path.is_dir() else []
    return [entry for entry in entries if _SAVE_NAME.fullmatch(entry.name) and not entry.is_symlink()]


def finished_saves(path: Path) -> list[str]:
    """The saves that have a manifest, the newest first. One whose manifest is damaged counts as the oldest."""
    times = {}
    for folder in _save_folders(path):
        if (folder / MANIFEST).exists():
            times[folder.name] = 0.0
            with contextlib.suppress(DamagedSave):
                manifest = read_manifest(folder).manifest
                times[folder.name] = manifest.get("time", 0.0)
                if manifest["folder"] != folder.name:  # someone has copied or renamed it, to keep it
                    del times[folder.name]
    return sorted(times, key=lambda name: -times[name])


def kept_saves(path: Path, index: Mapping[str, Any] | None) -> list[str]:
    """The saves to resume from, the newest first."""
    if index is None:
        return finished_saves(path)
    listed = [index["folder"], *index.get("older", [])]
    # The job that wrote the index may have been overtaken by another, which has then replaced its save.
    is_there = (path / listed[0] / ("rank-0.pt" if index["version"] == 1 else MANIFEST)).exists()
    return listed if is_there else list(dict.fromkeys([*listed, *finished_saves(path)]))


def unmarked_saves(path: Path) -> list[str]:
    """What looks like a save of version 1, which cannot be read without its checkpoint.json."""
    return [
        folder.name
        for folder in _save_folders(path)
        if (folder / "rank-0.pt").exists() and not any((folder / m).exists() for m in (WRITING, MANIFEST, _DELETING))
    ]


class NewSave:
    """A save that is being written. Its marker is locked, which tells other jobs that its writer is alive."""

    def __init__(self, path: Path, steps: int, damaged: Collection[Path]) -> None:
        index = read_index(path)
        if index and index["version"] == 1 and (path / index["folder"]).is_dir():
            _write_manifest(path / index["folder"], index)  # from now on it is kept and deleted like any other
        self._earlier = [name for name in kept_saves(path, index) if path / name not in damaged]
        self._superseded = [name for name in finished_saves(path) if not _is_locked(path / name / MANIFEST)]
        for folder in _save_folders(path):
            if (folder / _DELETING).exists() or ((folder / WRITING).exists() and not _is_locked(folder / WRITING)):
                _delete(folder, WRITING)
        self.folder = path / f"save-{steps}-{uuid.uuid4().hex[:8]}"
        (self.folder / "state").mkdir(parents=True)
        self._marker = open(self.folder / f"{WRITING}.new", "wb")  # noqa: SIM115
        with contextlib.suppress(OSError):  # without locks, a job that saves here meanwhile makes this save fail
            fcntl.flock(self._marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rename(self._marker.name, self.folder / WRITING)

    def commit(self, summary: Mapping[str, Any], checksums: Mapping[str, str], keep: int) -> None:
        """Make this the newest save, and only then delete those that it supersedes."""
        path = self.folder.parent
        manifest = {"version": VERSION, "folder": self.folder.name, "time": time.time(), **summary}
        self._marker.write(_with_checksum(manifest | {"files": checksums}))
        self._marker.flush()
        os.fsync(self._marker.fileno())
        try:
            os.rename(self.folder / WRITING, self.folder / MANIFEST)
        except FileNotFoundError:
            raise DistcoreError("another job is saving in this folder; give each job its own") from None
        older = [name for name in self._earlier if (path / name / MANIFEST).exists()][: keep - 1]
        (self.folder / INDEX).write_text(json.dumps(manifest | {"older": older}, indent=2) + "\n")
        flush(self.folder / INDEX, *(each for each in self.folder.rglob("*") if each.is_dir()), self.folder, path)
        os.replace(self.folder / INDEX, path / INDEX)
        flush(path)
        self._marker.close()
        for name in self._superseded:
            if name not in older:
                _delete(path / name, MANIFEST)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._marker.close()
        _delete(self.folder, WRITING)


def _with_checksum(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps({**manifest, "checksum": _checksum_of(manifest)}, indent=2).encode() + b"\n"


def _write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    partial = folder / f".{MANIFEST}.{uuid.uuid4().hex[:8]}"
    partial.write_bytes(_with_checksum(manifest))
    flush(partial)
    os.replace(partial, folder / MANIFEST)


def _is_locked(marker: Path) -> bool:
    """The kernel drops a lock when its process dies, so a dead job's save is never taken for a live one."""
    try:
        with open(marker, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _delete(folder: Path, marker: str) -> None:
    """The marker goes last, so that a later save finishes a deletion that was interrupted."""
    with contextlib.suppress(OSError):
        if not (folder / _DELETING).exists():
            os.rename(folder / marker, folder / _DELETING)
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != _DELETING:
                entry.unlink()
        shutil.rmtree(folder)
