"""Put exported weights in place, so that an interruption leaves each file as it was or whole."""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from distcore.errors import ConfigError
from distcore.training.checkpoint import owners
from distcore.training.checkpoint.storage import EagerFile, LocalLocation, Location, PathOrUrl, locate

DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
_SCRATCH = re.compile(rf"\.export-({owners.SIGNATURE})-[0-9a-f]{{8}}")


def dtype_name(dtype: object) -> str | None:
    """The name in ``DTYPES`` of a framework's type, or of a name for one."""
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    name = _SHORT_NAMES.get(name, name)
    if name not in DTYPES:
        raise ConfigError.of("dtype", f"got {dtype!r}", f"pass one of {', '.join(DTYPES)}")
    return name


class Export:
    """Weights on their way to ``destination``.

    On the main rank, a backend writes a file or a folder at ``path``. The Engine then gives each file the user's usual
    mode, flushes it, and renames or uploads it. Where the order of several files matters, the backend calls ``put``.
    """

    def __init__(self, destination: Location, dtype: str | None) -> None:
        #: Where the user wants the weights.
        self.destination = destination
        #: The type for floating-point tensors, from ``DTYPES``; None leaves each as it is.
        self.dtype = dtype
        #: A local path with the destination's name, at which nothing is yet.
        self.path = Path(destination.name or "export")
        #: Whether ``put`` renames a file, as against uploading or copying it.
        self.is_local = False

    @classmethod
    @contextlib.contextmanager
    def to(cls, destination: PathOrUrl) -> Iterator[Export]:
        """For a process that exports by itself: what the block writes at ``path`` is put in place as it ends."""
        export = cls(locate(destination), None)
        with export._staging():
            yield export
            export._finish(export.path)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[None]:
        """Make a scratch folder for ``path``, on the destination's own file system."""
        place = self.destination
        is_folder = place.path.is_dir() if isinstance(place, LocalLocation) else True
        if not is_folder:
            place = place.parent
        if isinstance(place, LocalLocation):
            _remove_abandoned(place)
        scratch = place.scratch_folder(f".export-{owners.signature()}-")
        try:
            (scratch / ".mode").touch()
            self._mode = (scratch / ".mode").stat().st_mode
            self.is_local = isinstance(place, LocalLocation) and scratch.parent == place.path
            self.path = scratch / self.path.name.replace("..", "export")
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    @staticmethod
    def create(file: Path) -> BinaryIO:
        """Open a large file at or below ``path`` for writing. It is quicker to flush than one from ``open``."""
        return EagerFile(file)

    def put(self, name: str) -> None:
        """Move one file of the folder ``path`` to the destination now."""
        self._put(self.path / name, self.destination / name)

    def _put(self, file: Path, place: Location) -> None:
        with contextlib.suppress(OSError):  # a mounted bucket has no modes
            file.chmod(self._mode)  # some libraries let only the owner read what they write
        place.put(file)

    def _finish(self, written: Path) -> Location:
        """Move what is left, and return where ``written`` now is."""
        if self.path.is_file():
            self._put(self.path, self.destination)
        for file in sorted(self.path.rglob("*")):
            if file.is_file():
                self.put(file.relative_to(self.path).as_posix())
        self.destination.flush()
        self.destination.parent.flush()
        return self.destination if written == self.path else self.destination / str(written.relative_to(self.path))


def _remove_abandoned(folder: Location) -> None:
    for name in folder.entries():
        match = _SCRATCH.fullmatch(name)
        if match and owners.is_abandoned(folder / name, match[1]):
            (folder / name).delete_folder()
