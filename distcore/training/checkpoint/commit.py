"""How the main rank adds a save to a folder, and deletes those that it supersedes."""

from __future__ import annotations

import contextlib
import json
import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.checkpoint import checksums, owners
from distcore.training.checkpoint.folder import (
    DELETING,
    INDEX,
    MANIFEST,
    REFUSED,
    VERSION,
    Contents,
    Save,
    encode_manifest,
    scan,
)
from distcore.training.checkpoint.storage import Location

DEFAULT_KEEP = 2


@dataclass
class History:
    """What one Engine knows of its run, and so which saves it may replace."""

    #: The saves that it wrote or resumed from, by the ``identity`` of their folders.
    own: set[str] = field(default_factory=set)
    #: Those that failed to load, which must not take the place of a good one among those that are kept.
    damaged: set[str] = field(default_factory=set)
    #: A name for each Engine that has carried this run on, with its own last.
    lineage: list[str] = field(default_factory=lambda: [_new_name()])
    #: The series that it has resumed from. A series is the saves of one folder, wherever they have been copied since.
    resumed_series: set[str | None] = field(default_factory=set)

    def inherit(self, save: Save) -> None:
        self.lineage = [*save.manifest.get("lineage", ()), self.lineage[-1]]
        self.resumed_series.add(save.manifest.get("series"))

    def is_own(self, save: Save) -> bool:
        """A run may keep a second folder, as for its best save, which it goes on with after a restart.

        In the series that it resumed from, a save that it has not seen is a later one, which it must not replace.
        """
        if save.folder.identity() in self.own:
            return True
        writer = save.manifest.get("lineage", [None])[-1]
        return writer in self.lineage[:-1] and save.manifest.get("series") not in self.resumed_series

    def has_gone_back_from(self, rival: Save) -> bool:
        """Whether a save that is not this run's own follows one that it resumed from."""
        series = rival.manifest.get("series")
        return series is not None and series in self.resumed_series


def _new_name() -> str:
    return uuid.uuid4().hex[:8]


class Commit:
    """One save, from its empty folder until it is the newest or has been refused.

    A save into another run's folder is written all the same, under a name that ``load`` passes over, and only then
    refused: it may be the only save of a long run.
    """

    def __init__(self, path: Location, steps: int, history: History, overwrite: bool) -> None:
        self._path = path
        self._history = history
        self._overwrite = overwrite
        self._is_finished = False
        contents = scan(path)
        self._rivals = self._find_rivals(contents)
        #: The save that this one is to follow.
        self.previous = None if self._rivals else next((save for save in contents.saves if not save.damage), None)
        if not self._rivals:
            for folder in contents.abandoned:
                _delete(folder)
            for folder in contents.empty:
                folder.delete_if_empty()
        self.folder = path / f"{REFUSED if self._rivals else 'save'}-{steps}-{_new_name()}"
        self.marker = self.folder / f"writing.{owners.signature()}"
        self.marker.mark()

    @property
    def will_be_refused(self) -> bool:
        return bool(self._rivals)

    def _find_rivals(self, contents: Contents) -> list[Save]:
        return [] if self._overwrite else [save for save in contents.saves if not self._history.is_own(save)]

    def finish(self, summary: Mapping[str, Any], files: Mapping[str, Any], keep: int | None) -> None:
        """Make this the newest save, and only then delete those that it supersedes.

        ``summary`` goes into its manifest and the index, and ``files`` into the manifest alone.
        """
        contents = scan(self._path)
        self._rivals = self._rivals or self._find_rivals(contents)
        names = self.folder.entries()
        if self.marker.name not in names or DELETING in names:
            raise DistcoreError(
                "another job has deleted this save before it was finished; give each job its own folder"
            )
        keep = keep or _last_keep(contents)
        number = 1 + max([0, *contents.turns.values(), *(save.order[0] for save in contents.saves)])
        manifest = {"version": VERSION, "folder": self.folder.name, "number": number, "time": time.time()}
        series = (self.previous and self.previous.manifest.get("series")) or _new_name()
        manifest |= {"keep": keep, "series": series, "lineage": self._history.lineage, **summary}
        if self._rivals:
            (self.folder / REFUSED).mark()
        else:
            _add_manifest_to_version_1(contents)
        (self.folder / "state").flush()
        checksums.write(self.folder / MANIFEST, [encode_manifest({**manifest, **files})])
        self.folder.flush()
        if self._rivals or not self._take_turn(number):
            raise self._refusal()
        older = [save.folder for save in contents.saves if self._is_worth_keeping(save)][: keep - 1]
        self._write_index(manifest | {"older": [folder.name for folder in older]})
        self._history.own.add(self.folder.identity())
        self._end()
        for save in contents.saves:
            if save.folder not in older:
                _delete(save.folder)
        with contextlib.suppress(OSError):
            for turn in contents.turns:
                (self._path / turn).delete()

    def _take_turn(self, number: int) -> bool:
        turn = self._path / f".turn-{number}"
        try:
            turn.mark(self.folder.name.encode())
        except OSError:
            # A store may answer a race with another error than FileExistsError, or answer our own repeated request so.
            if not turn.is_file():
                raise
            if turn.read() != self.folder.name.encode():
                (self.folder / REFUSED).mark()
                return False
        return True

    def _is_worth_keeping(self, save: Save) -> bool:
        return self._history.is_own(save) and save.folder.identity() not in self._history.damaged and not save.damage

    def _write_index(self, index: Mapping[str, Any]) -> None:
        scratch = self.folder.scratch_folder(".index-")
        try:
            (scratch / INDEX).write_text(json.dumps(index, indent=2) + "\n")
            (self._path / INDEX).put(scratch / INDEX)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._path.flush()

    def _refusal(self) -> DistcoreError:
        self._end()
        rival = self._rivals[0].folder.name if self._rivals else "a save"
        if self._rivals and self._history.has_gone_back_from(self._rivals[0]):
            problem = "is later than the save that this run resumed from; save in another folder"
        else:
            problem = "is another run's or another Engine's; give each its own folder, resume with load()"
        return DistcoreError(
            f"it holds {rival}, which {problem}, or pass overwrite=True to replace those saves. Nothing is lost: "
            f"this save is in {self.folder}, which load() takes as a path"
        )

    def _end(self) -> None:
        self._is_finished = True
        with contextlib.suppress(OSError):
            self.marker.delete()

    def abandon(self) -> None:
        """Remove what a failed save has written."""
        if not self._is_finished:
            _delete(self.folder)


def _last_keep(contents: Contents) -> int:
    for save in contents.saves:
        if "keep" in save.manifest:
            return int(save.manifest["keep"])
    return max(len(contents.saves), DEFAULT_KEEP)  # before version 3 it was not stored


def _add_manifest_to_version_1(contents: Contents) -> None:
    """Only checkpoint.json describes such a save, and that is about to be replaced."""
    for save in contents.saves:
        if save.manifest.get("version") == 1:
            (save.folder / MANIFEST).delete()  # an earlier attempt may have been killed while writing it
            checksums.write(save.folder / MANIFEST, [encode_manifest(save.manifest)])


def _delete(folder: Location) -> None:
    """The marker goes last, so that a later save finishes a deletion that was interrupted."""
    with contextlib.suppress(OSError):
        names = folder.entries()
        if names and DELETING not in names:
            with contextlib.suppress(OSError):  # the disk may be full
                (folder / DELETING).mark()
        (folder / MANIFEST).delete()
        for name, is_folder in names.items():
            if is_folder:
                (folder / name).delete_folder()
            elif name not in (MANIFEST, DELETING):
                (folder / name).delete()
        # The save is gone when its own files are. Deleting a file raises if it fails, so any that is here now is new,
        # from a program that syncs the folder. Only a subfolder can have stayed behind in silence.
        subfolders = [name for name, is_folder in folder.entries().items() if is_folder]
        if not subfolders:
            folder.delete_folder()
