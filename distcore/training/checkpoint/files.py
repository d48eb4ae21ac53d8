"""A save's files, as a backend writes and reads them."""

from __future__ import annotations

import io
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from distcore.training.checkpoint import checksums
from distcore.training.checkpoint.checksums import Bytes
from distcore.training.checkpoint.folder import Save
from distcore.training.checkpoint.storage import LocalLocation, Location, locate
from distcore.training.pickles import DataUnpickler, UntrustedValue

_STATE = "state"


class NewSave:
    """This rank's files in a save that is being made. The Engine checksums, flushes and uploads them."""

    def __init__(self, folder: Location, unpickler: type[DataUnpickler], in_background: bool) -> None:
        #: Whether training will go on before the parts of ``add_file`` are read, so that they must be copies.
        self.in_background = in_background
        #: The names of the stored values that ``load`` will read only if it is ``trusted``.
        self.untrusted: list[str] = []
        self._folder = folder
        self._unpickler = unpickler
        self._parts: dict[str, Iterable[Bytes]] = {}
        self._local_names: list[str] = []
        self._scratch: Path | None = None

    def add_file(self, name: str, parts: Iterable[Bytes]) -> None:
        """Add a file that consists of ``parts``, which are read later, one at a time. No other rank may add it too."""
        self._parts[f"{_STATE}/{name}"] = parts

    def local_file(self, name: str) -> Path:
        """Add a file that the framework writes itself, and return the path at which it must do so."""
        self._scratch = self._scratch or self._folder.scratch_folder(".scratch-")
        self._local_names.append(name)
        (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
        return self._scratch / name

    def pickle(self, value: object) -> bytes:
        """``pickle.dumps``, which also has the user warned if ``load`` will need to be ``trusted``."""
        content = pickle.dumps(value)
        try:
            self._unpickler(io.BytesIO(content)).load()
        except UntrustedValue as error:
            self.untrusted.append(error.name)
        return content

    def _add_record(self, name: str, content: bytes) -> None:
        self._parts[name] = [content]

    def _write(self) -> dict[str, str]:
        """Store every file, and return the checksums."""
        sums = {}
        while self._parts:
            name, parts = self._parts.popitem()  # which frees each copy as soon as it is written
            sums[name] = checksums.write(self._folder / name, parts)
        for name in self._local_names:
            assert self._scratch is not None
            sums[f"{_STATE}/{name}"] = checksums.of_local_file(self._scratch / name)
            (self._folder / _STATE / name).put(self._scratch / name)
        self._discard_scratch()
        return sums

    def _discard_scratch(self) -> None:
        if self._scratch is not None:
            locate(self._scratch).delete_folder()


class OpenSave:
    """A save whose files match their checksums, for a backend to read."""

    def __init__(self, save: Save, unpickler: type[DataUnpickler], *, trusted: bool, only_model: bool) -> None:
        #: The saving job's ``backend``, ``steps``, ``world_size``, ``parallel``, ``layout`` and ``precision``.
        self.manifest: Mapping[str, Any] = save.manifest
        #: Whether the user has allowed stored code to run.
        self.trusted = trusted
        #: Whether to read just the model, and leave the optimizer and the loss scale as they are.
        self.only_model = only_model
        #: What to read pickles with: the backend's own ``unpickler``, unless the save is trusted.
        self.unpickler: type[pickle.Unpickler] = pickle.Unpickler if trusted else unpickler
        self._state = save.folder / _STATE
        self._downloads: tempfile.TemporaryDirectory[str] | None = None

    def __str__(self) -> str:
        return str(self._state.parent)

    def has(self, name: str) -> bool:
        """Whether the backend stored a file of that name."""
        return (self._state / name).is_file()

    def open(self, name: str) -> BinaryIO:
        """One of the backend's files, for reading and seeking."""
        return (self._state / name).open()

    def unpickle(self, content: bytes) -> Any:
        """``pickle.loads``, which runs no stored code unless the save is trusted."""
        return self.unpickler(io.BytesIO(content)).load()

    def local_file(self, name: str) -> Path:
        """The path of one of the backend's files, which is downloaded if it is in a bucket."""
        if isinstance(self._state, LocalLocation):
            return self._state.path / name
        self._downloads = self._downloads or tempfile.TemporaryDirectory(prefix="distcore-")
        file = Path(self._downloads.name, name)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with self.open(name) as source, open(file, "wb") as target:
                shutil.copyfileobj(source, target)
        return file

    def close(self) -> None:
        """Delete what was downloaded."""
        if self._downloads is not None:
            self._downloads.cleanup()
