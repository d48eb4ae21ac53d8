"""What a checkpoint's folder holds.

::

    checkpoint.json           the format's version, and the newest save's manifest
    .turn-N                   taken by the folder's Nth save; of two jobs that save at once, only one can create it
    save-STEP-XXXXXXXX/
        save.json             this save's manifest, with a checksum of every file
        state/                model and optimizer, in the backend's format
        rank-N.pt             that rank's random state, data position and extra, and the loop's own state

A save is finished once its save.json is whole. Empty files mark its other conditions: ``writing.HOST-PID``,
``deleting``, and ``refused`` for one that another run has kept out. A folder with neither a manifest nor a marker is
not ours, and is never deleted. Version 1 had no manifests, and kept only the save that checkpoint.json names.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.checkpoint import owners
from distcore.training.checkpoint.storage import Location

VERSION = 3
INDEX = "checkpoint.json"
MANIFEST = "save.json"
DELETING = "deleting"
REFUSED = "refused"
SAVE_NAME = re.compile(rf"(save|{REFUSED})-[0-9]+-[0-9a-f]{{8}}")
#: Version 2 did not sign its marker.
_WRITING = re.compile(rf"writing(?:\.({owners.SIGNATURE}))?")
_TURN = re.compile(r"\.turn-([0-9]+)")
_FIELDS = {
    "version": int,
    "folder": str,
    "backend": str,
    "steps": int,
    "world_size": int,
    "parallel": dict,
    "layout": dict,
}


@dataclass(frozen=True)
class Save:
    """A finished save."""

    folder: Location
    manifest: Mapping[str, Any]
    #: What is wrong with its save.json. The manifest is then checkpoint.json's copy, or empty.
    damage: str | None = None

    @property
    def order(self) -> tuple[int, float]:
        """Later saves have larger ones. Before version 3 there were only the hosts' clocks to go by."""
        return self.manifest.get("number", 0), self.manifest.get("time", 0.0)


@dataclass
class Contents:
    """A checkpoint's folder, as one look has found it."""

    entries: dict[str, bool]
    index: dict[str, Any] | None
    #: The newest first.
    saves: list[Save] = field(default_factory=list)
    #: Saves of other runs, which were refused here and are kept for their owners.
    refused: list[Location] = field(default_factory=list)
    #: What dead jobs have left unfinished.
    abandoned: list[Location] = field(default_factory=list)
    #: Folders whose job has died before making its marker, or is about to make it.
    empty: list[Location] = field(default_factory=list)
    #: What looks like a save, and has neither a manifest nor a marker.
    unmarked: list[Location] = field(default_factory=list)

    @property
    def turns(self) -> dict[str, int]:
        """The number of each ``.turn-N`` file."""
        return {name: int(match[1]) for name in self.entries if (match := _TURN.fullmatch(name))}


def scan(path: Location) -> Contents:
    entries = path.entries()
    contents = Contents(entries, _read_index(path) if INDEX in entries else None)
    for name, is_folder in sorted(entries.items()):
        if is_folder and SAVE_NAME.fullmatch(name):
            _classify(path / name, contents)
    contents.saves.sort(key=lambda save: save.order, reverse=True)
    return contents


def _classify(folder: Location, contents: Contents) -> None:
    names = folder.entries()
    writers = [match for match in map(_WRITING.fullmatch, names) if match]
    is_indexed = contents.index is not None and contents.index["folder"] == folder.name
    if not names:
        contents.empty.append(folder)
        return
    if DELETING in names:
        contents.abandoned.append(folder)
        return
    save = read_save(folder, contents.index)
    if save.damage and writers:
        if owners.is_abandoned(folder / writers[0][0], writers[0][1]):
            contents.abandoned.append(folder)
    elif REFUSED in names or folder.name.startswith(REFUSED):
        contents.refused.append(folder)
    elif MANIFEST not in names and not is_indexed:
        if "rank-0.pt" in names:
            contents.unmarked.append(folder)
    elif save.damage or save.manifest["folder"] == folder.name:  # or else someone has copied or renamed it, to keep it
        contents.saves.append(save)


def read_save(folder: Location, index: Mapping[str, Any] | None = None) -> Save:
    indexed = index if index and index["folder"] == folder.name else {}
    if indexed.get("version") == 1:
        return Save(folder, indexed)
    try:
        manifest = _parse((folder / MANIFEST).read())
    except (FileNotFoundError, NotADirectoryError):
        return Save(folder, indexed, f"{MANIFEST} is missing")
    if manifest is None or manifest.pop("checksum", None) != _checksum_of(manifest):
        return Save(folder, indexed, f"{MANIFEST} does not match its checksum")
    return Save(folder, manifest)


def _read_index(path: Location) -> dict[str, Any] | None:
    try:
        content = (path / INDEX).read()
    except FileNotFoundError:
        return None
    index = _parse(content)
    if index is None and content:  # a file system that cannot rename may be left with an empty one
        has_saves = any(map(SAVE_NAME.fullmatch, path.entries()))
        fix = "delete it to use the newest whole save" if has_saves else "use another folder"
        raise DistcoreError(f"its {INDEX} is damaged, or another program's; {fix}")
    return index


def _parse(content: bytes) -> dict[str, Any] | None:
    try:
        data = json.loads(content)
    except ValueError:
        return None
    if not isinstance(data, dict):
        return None
    if isinstance(data.get("version"), int) and not 1 <= data["version"] <= VERSION:
        raise DistcoreError(f"its format has version {data['version']}, and this is {VERSION}; upgrade distcore")
    is_whole = all(isinstance(data.get(key), kind) for key, kind in _FIELDS.items())
    return data if is_whole and SAVE_NAME.fullmatch(data["folder"]) else None


def encode_manifest(manifest: Mapping[str, Any]) -> bytes:
    """The content of a save.json."""
    return json.dumps({**manifest, "checksum": _checksum_of(manifest)}, indent=2).encode() + b"\n"


def _checksum_of(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
