"""How the ranks write a save together, at once or in the background."""

from __future__ import annotations

import errno
import io
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distcore.errors import DistcoreError
from distcore.training.checkpoint import sharing
from distcore.training.checkpoint.commit import Commit, History
from distcore.training.checkpoint.files import NewSave
from distcore.training.checkpoint.hooks import CheckpointHooks
from distcore.training.checkpoint.storage import LocalLocation, Location
from distcore.training.pickles import UntrustedValue
from distcore.training.together import Ranks, together

_NEARLY_FULL_BYTES = 2**20


@dataclass(frozen=True)
class _Readiness:
    """What a rank tells the others before anything is written."""

    non_finite: Collection[str]
    untrusted: str | None
    #: Only the main rank has the rest: the new save's marker, and the weights that were not finite in the last save.
    marker: tuple[str, str] | None = None
    will_be_refused: bool = False
    non_finite_before: Collection[str] | None = None


class Saving:
    """One rank's part in one save."""

    def __init__(self, backend: CheckpointHooks, path: Location, summary: dict[str, Any], keep: int | None) -> None:
        self._backend = backend
        self._strategy = backend.strategy
        self._path = path
        self._action = f"save {path}"
        self._summary = summary
        self._keep = keep
        self._commit: Commit | None = None
        self._files: NewSave | None = None

    def begin(
        self, record: Mapping[str, Any], history: History, overwrite: bool, wait: bool, excused: Collection[str]
    ) -> Ranks | None:
        """Make the save's folder, and collect this rank's files. Return the ranks for a background save, if it is one.

        ``excused`` names the weights that were not finite in a loaded save whose manifest does not list them.
        """
        backend = self._backend
        content = io.BytesIO()

        def prepare() -> _Readiness:
            backend.write_record(record, content)
            non_finite = list(backend.non_finite_weights())
            untrusted = _first_untrusted(backend, content)
            if not self._strategy.is_main:
                return _Readiness(non_finite, untrusted)
            commit = self._commit = Commit(self._path, self._summary["steps"], history, overwrite)
            before = commit.previous.manifest.get("non_finite", excused) if commit.previous else None
            marker = (commit.folder.name, commit.marker.name)
            return _Readiness(non_finite, untrusted, marker, commit.will_be_refused, before)

        with self._cleaning_up():
            everyone = sharing.on_every_rank(self._strategy, self._action, prepare)
            main = everyone[0]
            assert main.marker is not None
            self._judge_weights({name for rank in everyone for name in rank.non_finite}, main.non_finite_before)
            folder = self._path / main.marker[0]
            background = None if wait or main.will_be_refused else backend.background_ranks()
            with together(self._strategy, self._action):
                sharing.require_visible(self._strategy, folder / main.marker[1])
            files = self._files = NewSave(folder, backend.unpickler, in_background=background is not None)
            files._add_record(f"rank-{self._strategy.environment.global_rank}.pt", content.getvalue())
            backend.save_state(files)
        for name in (*(rank.untrusted for rank in everyone), *files.untrusted):
            if name is not None:
                backend.warn_once(
                    f"the save holds a {name}, which is not plain data, so load() will need trusted=True; "
                    "to avoid that, store numbers, text, lists, dicts and tensors"
                )
        return background

    def _judge_weights(self, non_finite: set[str], before: Collection[str] | None) -> None:
        """A model may hold an infinity on purpose, as in a mask. What tells of a failed run is a new one."""
        self._summary["non_finite"] = sorted(non_finite)
        if before is None:
            if non_finite:
                self._backend.warn_once(f"{min(non_finite)} holds NaN or infinity, and is saved as it is")
            return
        new = non_finite.difference(before)
        if new:
            raise DistcoreError(
                f"cannot {self._action}: {min(new)} is no longer finite, so this save would push out a good one; "
                "resume from the last save, or save to another folder to look into it"
            )

    def finish(self, ranks: Ranks) -> None:
        """Write this rank's files, and commit the save once every rank has."""

        def commit() -> None:
            assert self._commit is not None
            files = {name: checksum for sums in by_rank for name, checksum in sums.items()}
            listing = {"files": files, "files_by_rank": [sorted(sums) for sums in by_rank]}
            self._commit.finish(self._summary, listing, self._keep)

        assert self._files is not None
        with self._cleaning_up():
            by_rank = sharing.on_every_rank(ranks, self._action, self._files._write)
            sharing.on_main_rank(self._strategy, self._action, commit, ranks)

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """Remove a save that has failed. Frameworks report a full disk as anything but that, so look at the disk."""
        try:
            yield
        except Exception as error:
            is_full = _is_disk_full(self._path, error)
            if self._files:
                self._files._discard_scratch()
            if self._commit:
                self._commit.abandon()
            if is_full:
                raise DistcoreError(
                    f"cannot {self._action}: the disk is full, or its quota is used up (no space left on device); "
                    "earlier saves are unharmed, and a new one needs room beside them: free some, or lower keep"
                ) from error
            raise


def _first_untrusted(backend: CheckpointHooks, record: io.BytesIO) -> str | None:
    record.seek(0)
    try:
        backend.read_record(record, backend.unpickler)
    except UntrustedValue as error:
        return error.name
    return None


def _is_disk_full(path: Location, error: BaseException | None) -> bool:
    """Another rank's error arrives as text, so the errors are searched as text."""
    signs = [os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)]
    while error is not None:
        if any(sign in str(error) for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    if not isinstance(path, LocalLocation) or not path.path.is_dir():
        return False
    usage = shutil.disk_usage(path.path)
    return usage.total > 0 and usage.free < _NEARLY_FULL_BYTES  # a mounted bucket may report no size at all
