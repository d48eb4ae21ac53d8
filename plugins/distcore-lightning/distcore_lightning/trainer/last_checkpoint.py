"""Where a stopped job's checkpoint goes, and how the requeued job finds it.

With the default logger, each run has a new ``version_N`` folder, in which ``ckpt_path="last"`` finds nothing. The
earlier folders may be other experiments', so a run that is unfinished leaves a note that says whose folder is whose.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import itertools
import json
import os
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any, TypedDict

import distcore
from distcore_lightning import packages
from distcore_lightning.internals import fit_loop, replace
from distcore_lightning.job import LightningJob

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

#: The folder of notes, in the Trainer's ``default_root_dir``.
_NOTES = ".distcore-unfinished"
#: The calls of ``fit()`` that have returned in this process. It tells apart a script's runs, such as its folds.
_finished_fits = 0


class _Note(TypedDict):
    #: Where the run saves its last checkpoint.
    path: str
    #: Which ``fit()`` of which script it is.
    call: str
    #: Digests of the command line, and of the seed and hyperparameters. Either may hold a secret.
    command: str
    settings: str
    job_id: str | None
    #: Whether it was told to stop. Otherwise it has crashed, or is still running.
    was_stopped: bool
    time: float


class LastCheckpoint:
    """The ``last.ckpt`` of one Trainer."""

    def __init__(self, job: LightningJob, package: str) -> None:
        self._job = job
        self._package = package
        #: This run's note, with no path yet; None where Lightning finds the checkpoint by itself.
        self._note: _Note | None = None
        self._asks_for_last = False

    def find(self, trainer: Trainer, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments of ``fit()``, with an earlier attempt's checkpoint in the place of ``"last"``."""
        callback = trainer.checkpoint_callback
        if trainer.state.fn != "fit":
            return arguments
        self._note = None
        if callback is not None and (getattr(callback, "dirpath", "") is not None or not trainer.loggers):
            return arguments
        self._note = self._describe(arguments[0])
        is_last = [isinstance(argument, str) and argument == "last" for argument in arguments]
        self._asks_for_last = any(is_last)
        if not self._asks_for_last or fit_loop.has_last_checkpoint(trainer):
            return arguments
        earlier = self._earlier_attempt(trainer, self._note)
        if earlier is None:
            return arguments
        self._note["was_stopped"] = earlier["was_stopped"]
        if callback is not None:  # it then keeps its best checkpoints too
            replace(callback, "dirpath", os.path.dirname(earlier["path"]))
        place = is_last.index(True)
        return (*arguments[:place], earlier["path"], *arguments[place + 1 :])

    def path(self, trainer: Trainer) -> str:
        """Where ``ckpt_path="last"`` looks. As in ModelCheckpoint, another run's file is not replaced."""
        callback = trainer.checkpoint_callback
        folder = str(getattr(callback, "dirpath", None) or trainer.default_root_dir)
        name = getattr(callback, "CHECKPOINT_NAME_LAST", "last")
        extension = getattr(callback, "FILE_EXTENSION", ".ckpt")
        known = (getattr(callback, "last_model_path", None), trainer.ckpt_path)
        own = {os.path.abspath(path) for path in known if path}
        versions = itertools.chain([""], (f"-v{number}" for number in itertools.count(1)))
        paths = (os.path.join(folder, f"{name}{version}{extension}") for version in versions)
        return next(path for path in paths if os.path.abspath(path) in own or not self._files(path).exists(path))

    def note_start(self, trainer: Trainer) -> None:
        """A job that crashes and is restarted finds what ``ModelCheckpoint(save_last=True)`` has saved."""
        if self._note is not None and self._asks_for_last and trainer.is_global_zero:
            self._write(trainer, self.path(trainer))

    def note_stop(self, trainer: Trainer, path: str) -> None:
        if self._note is not None and trainer.is_global_zero:
            self._note["was_stopped"] = True
            self._write(trainer, path)

    def note_end(self, trainer: Trainer) -> None:
        """``max_time``, or a script that polls for signals, ends ``fit()`` with the run unfinished."""
        global _finished_fits
        has_converged = any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)
        is_unfinished = trainer.should_stop and not has_converged
        if not is_unfinished:
            _finished_fits += 1
        if self._note is None or not self._note["path"]:
            return
        if is_unfinished:
            self.note_stop(trainer, self._note["path"])
        else:
            file = self._file_of(trainer, self._note["path"])
            with contextlib.suppress(FileNotFoundError):
                self._files(file).rm(file)

    def _describe(self, module: LightningModule) -> _Note:
        plain = {key: value for key, value in module.hparams.items() if isinstance(value, str | int | float)}
        return _Note(
            path="",
            call=f"{os.path.basename(sys.argv[0])} {type(module).__name__} {_finished_fits}",
            command=_digest(sys.argv[1:]),
            settings=_digest([os.environ.get("PL_GLOBAL_SEED"), sorted(plain.items(), key=str)]),
            job_id=self._job.environment.job_id,
            was_stopped=False,
            time=time.time(),
        )

    def _earlier_attempt(self, trainer: Trainer, own: _Note) -> _Note | None:
        notes = [note for note in self._read_notes(trainer) if note["call"] == own["call"]]
        notes = [note for note in notes if self._files(note["path"]).exists(note["path"])]
        same_command = [note for note in notes if note["command"] == own["command"]]
        same_job = [note for note in same_command if own["job_id"] and note["job_id"] == own["job_id"]]
        if same_job:
            return max(same_job, key=lambda note: note["time"])
        alike = [note for note in same_command if note["was_stopped"] and note["settings"] == own["settings"]]
        if len(alike) == 1:
            return alike[0]
        stopped = alike or [note for note in notes if note["was_stopped"]]
        has_own_folder = trainer.checkpoint_callback is not None and isinstance(trainer.loggers[0].version, str)
        if stopped and not has_own_folder:
            path = max(stopped, key=lambda note: note["time"])["path"]
            raise distcore.DistcoreError(
                f'ckpt_path="last" finds nothing in this run\'s folder, but a stopped run of this script, with other '
                f"arguments or settings, saved {path}; pass that path to continue it, or give each run a folder of its "
                "own with ModelCheckpoint(dirpath=...)"
            )
        return None

    def _read_notes(self, trainer: Trainer) -> list[_Note]:
        folder = os.path.join(trainer.default_root_dir, _NOTES)
        files = self._files(folder)
        notes = []
        if files.exists(folder):
            for file in files.ls(folder, detail=False):
                with contextlib.suppress(FileNotFoundError, ValueError):  # another run is writing or removing it
                    notes.append(json.loads(files.cat_file(file)))
        return notes

    def _write(self, trainer: Trainer, path: str) -> None:
        assert self._note is not None
        self._note["path"] = path
        file = self._file_of(trainer, path)
        files = self._files(file)
        try:
            files.makedirs(os.path.dirname(file), exist_ok=True)
            files.pipe_file(file, json.dumps(self._note).encode())
        except OSError as error:
            message = f'cannot write {file}, so ckpt_path="last" will not find this run: {error}'
            warnings.warn(f"{message}; set ModelCheckpoint's dirpath", distcore.DistcoreWarning, stacklevel=2)

    def _file_of(self, trainer: Trainer, path: str) -> str:
        return os.path.join(trainer.default_root_dir, _NOTES, f"{_digest(path)}.json")

    def _files(self, path: str) -> Any:
        """The fsspec file system of a path, which may be a URL."""
        return importlib.import_module(f"{packages.fabric_of(self._package)}.utilities.cloud_io").get_filesystem(path)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
