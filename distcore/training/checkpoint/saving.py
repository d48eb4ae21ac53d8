"""How the ranks write a save together, at once or in the background."""

from __future__ import annotations

import errno
import os
import shutil
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distcore.errors import DistcoreError, DistcoreWarning
from distcore.supervision import rank
from distcore.training.backend import AnyBackend, BackgroundWrite
from distcore.training.checkpoint import checksums
from distcore.training.checkpoint.folder import WRITING, NewSave
from distcore.training.together import Ranks, together
from distcore.training.workers import Workers

#: How long a failing rank waits for a background save, whose other ranks may be gone.
_SECONDS_WHEN_FAILING = 60
_NEARLY_FULL_BYTES = 2**20


class Saver:
    """An Engine's saves, of which one at a time may be in the background."""

    def __init__(self, strategy: Workers) -> None:
        self._strategy = strategy
        #: Saves that failed to load, which must not take the place of a good one among those that are kept.
        self.damaged: set[Path] = set()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(
        self,
        engine: AnyBackend,
        path: Path,
        summary: Mapping[str, Any],
        record: Mapping[str, Any],
        keep: int,
        wait: bool,
    ) -> None:
        self.wait()
        strategy = self._strategy
        plan = self._strategy.plan
        summary = {
            "backend": strategy.name,
            "world_size": plan.world_size,
            "parallel": plan.parallel.to_dict(),
            "layout": dict(zip(plan.layout.axes, plan.layout.shape, strict=True)),
            "precision": plan.precision,
            "global_size": plan.batch.global_size,
            **summary,
        }
        job = _Saving(path.absolute(), f"save {path}", strategy.environment.global_rank or 0, summary, keep)
        with job.cleaning_up():
            with together(strategy, job.action):
                if strategy.is_main:
                    job.new = NewSave(job.path, summary["steps"], self.damaged)
            folder = job.path / strategy.broadcast(job.new.folder.name if job.new else "")
            with together(strategy, job.action):
                if not _is_visible(folder):
                    raise DistcoreError("rank 0's folder is not there; use a file system that all nodes share")
                with open(folder / f"rank-{job.rank}.pt", "wb") as file:
                    engine.write_record(record, file)
            background = None if wait else engine.start_writing_state(folder / "state")
            if background is None:
                return job.finish(strategy, folder, engine.write_state(folder / "state"))
        self._thread = threading.Thread(target=self._finish, args=(job, folder, background), name="distcore-save")
        self._thread.start()
        strategy._before_teardown.callback(self._wait_at_teardown)

    def _finish(self, job: _Saving, folder: Path, background: BackgroundWrite) -> None:
        try:
            with job.cleaning_up():
                job.finish(background, folder, background.wait())
        except Exception as error:
            self._error = error
            if job.rank == 0:  # the next save, which raises it, may be hours away
                warnings.warn(f"a save in the background has failed: {error}", DistcoreWarning, stacklevel=1)

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()  # its collectives have the group's time limit
        error = self._error
        self._thread = None
        self._error = None
        if error is not None:
            raise error

    def _wait_at_teardown(self) -> None:
        if self._thread is not None:
            with rank.activity("saving"):
                if self._strategy.is_failing:  # the script's own exception is the one to report
                    self._thread.join(_SECONDS_WHEN_FAILING)
                    self._thread = self._error = None
                self.wait()


@dataclass
class _Saving:
    """One rank's part in one save."""

    path: Path
    action: str
    rank: int
    summary: Mapping[str, Any]
    keep: int
    #: Only the main rank has it.
    new: NewSave | None = None

    def finish(self, ranks: Ranks, folder: Path, written: Iterable[Path] | None) -> None:
        """Flush and checksum the files, each on the rank that wrote it where that is known, and commit."""
        own = [f"rank-{self.rank}.pt", *(file.relative_to(folder).as_posix() for file in written or ())]
        with together(ranks, self.action):
            sums = checksums.flush_and_checksum(folder, own)
        everyones = ranks.all_gather(sums)
        sums = {name: value for each in everyones for name, value in each.items()}
        with together(ranks, self.action):
            sizes = _file_sizes(folder, sums) if self.new else {}
        if sizes := ranks.all_gather(sizes)[0]:
            with together(ranks, self.action):
                own_sums = checksums.flush_and_checksum(
                    folder, checksums.divide_files(sizes, self.rank, len(everyones))
                )
            sums |= {name: value for each in ranks.all_gather(own_sums) for name, value in each.items()}
        with together(ranks, self.action):
            if self.new:
                self.new.commit(self.summary, sums, self.keep)

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Remove a save that has failed. Frameworks report a full disk as anything but that, so look at the disk."""
        try:
            yield
        except Exception as error:
            is_full = _is_disk_full(self.path, error)
            if self.new:
                self.new.abandon()
            if is_full:
                raise DistcoreError(
                    f"cannot {self.action}: the disk is full, or its quota is used up (no space left on device); "
                    "earlier saves are unharmed, and a new one needs room beside them: free some, or lower keep"
                ) from error
            raise


def _file_sizes(folder: Path, known: Mapping[str, str]) -> dict[str, int]:
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name: file.stat().st_size for name, file in files.items() if name not in known and name != WRITING}


def _is_visible(folder: Path) -> bool:
    # Listing the parent makes NFS forget that the folder was not there.
    return folder.parent.is_dir() and folder.name in os.listdir(folder.parent)


def _is_disk_full(path: Path, error: BaseException | None) -> bool:
    """Another rank's error arrives as text, so the errors are searched as text."""
    signs = [os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)]
    while error is not None:
        if any(sign in str(error) for sign in signs):
            return True
        error = error.__cause__ or error.__context__
    return path.is_dir() and shutil.disk_usage(path).free < _NEARLY_FULL_BYTES
