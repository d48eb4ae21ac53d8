"""Where a checkpoint is kept: a folder on a file system, or a prefix in a bucket.

Both offer only what object stores, and the file systems that mount them, can do: a file is written once from start to
end, and no folder is renamed.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import posixpath
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from distcore.errors import ConfigError, DistcoreError
from distcore.redact import hide_url_passwords

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

PathOrUrl = str | os.PathLike[str]
#: What ``Path`` makes of a URL.
_URL_WITH_ONE_SLASH = re.compile(r"[a-z][a-z0-9]+:/[^/]")
#: How a file system says that it cannot rename a file, or not from there to here.
_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV)
_WRITEBACK_BYTES = 16 * 2**20


def locate(path: PathOrUrl) -> Location:
    """The file or folder that a script has named."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError.of("path", f"got {type(path).__name__}", "pass a folder's path, or a URL")
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return RemoteLocation.of(text)
    if _URL_WITH_ONE_SLASH.match(text):
        raise DistcoreError(
            f"{hide_url_passwords(text)} looks like a URL from which Path() has dropped a slash; pass the URL as a str"
        )
    # Absolute, since the script may change its working folder while a save is in the background.
    return LocalLocation(Path(text).absolute(), shown=Path(text))


class Location(ABC):
    """A file or a folder, which need not exist. Its ``str`` is for messages, and holds no password."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abstractmethod
    def for_script(self) -> Path | str:
        """The path, or the URL, in the form in which the script gave it."""

    @abstractmethod
    def identity(self) -> str:
        """A text that is the same however the place was spelt."""

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """For each name in this folder, whether it is a folder itself. A link is not. Empty if there is no folder."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def modified(self) -> float:
        """When the file was written, in seconds since the epoch."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def open(self) -> BinaryIO:
        """The file, for reading and seeking."""

    @abstractmethod
    def create(self) -> AbstractContextManager[BinaryIO]:
        """A new file, with any folders above it. Its content is safely stored once the block ends."""

    @abstractmethod
    def mark(self, content: bytes = b"") -> None:
        """Create a small file, or raise FileExistsError. Of several jobs that try at once, only one succeeds."""

    @abstractmethod
    def put(self, file: Path) -> None:
        """Move a local file here, in place of any other, in one step."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the file, if it is there."""

    @abstractmethod
    def delete_folder(self) -> None:
        """Delete the folder and all that it holds, as far as that can be done."""

    def delete_if_empty(self) -> None:  # noqa: B027
        """Delete the folder, unless it holds anything by now. A bucket has no empty folders."""

    def flush(self) -> None:  # noqa: B027
        """Wait until the names in this folder are safely stored."""

    def scratch_folder(self, prefix: str) -> Path:
        """Make a local folder for files that are to be ``put`` into this folder. The caller deletes it."""
        return Path(tempfile.mkdtemp(prefix="distcore-"))

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def files(self) -> Iterator[str]:
        """The relative name of each file below this folder."""
        for name, is_folder in sorted(self.entries().items()):
            if is_folder:
                yield from (f"{name}/{inner}" for inner in (self / name).files())
            else:
                yield name


@dataclass(frozen=True)
class LocalLocation(Location):
    """A place on a file system. ``path`` is absolute, and ``shown`` is as the script gave it."""

    path: Path
    shown: Path = field(compare=False)

    def __str__(self) -> str:
        return str(self.shown)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> LocalLocation:
        return LocalLocation(self.path.parent, self.shown.parent if self.shown.name else self.path.parent)

    def __truediv__(self, name: str) -> LocalLocation:
        return LocalLocation(self.path / name, self.shown / name)

    def for_script(self) -> Path:
        return self.shown

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def entries(self) -> dict[str, bool]:
        try:
            with os.scandir(self.path) as found:
                return {entry.name: entry.is_dir(follow_symlinks=False) for entry in found}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def is_file(self) -> bool:
        return self.path.is_file()

    def modified(self) -> float:
        return self.path.stat().st_mtime

    def size(self) -> int:
        return self.path.stat().st_size

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with EagerFile(self.path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def mark(self, content: bytes = b"") -> None:
        for tries_left in reversed(range(5)):  # another job may clear an empty folder away at any moment
            try:
                with contextlib.suppress(FileExistsError):
                    self.path.parent.mkdir(parents=True)
                with open(self.path, "xb") as file:
                    file.write(content)
                return
            except FileNotFoundError:
                if not tries_left:
                    raise

    def put(self, file: Path) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _flush(file)
        try:
            os.replace(file, self.path)
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            self._copy(file)
            file.unlink()

    def _copy(self, file: Path) -> None:
        """A mounted bucket that cannot rename shows a file only once it is closed, and may refuse to overwrite one."""
        for is_last_try in (False, True):
            try:
                with open(file, "rb") as source, self.create() as target:
                    return shutil.copyfileobj(source, target)
            except PermissionError:
                if is_last_try or not self.is_file():
                    raise
                self.path.unlink()

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def delete_folder(self) -> None:
        for _ in range(3):  # a program that uploads the files may be adding markers of its own beside them
            if os.path.lexists(self.path):
                shutil.rmtree(self.path, ignore_errors=True)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # some network file systems cannot flush a folder
            _flush(self.path)

    def scratch_folder(self, prefix: str) -> Path:
        """Inside this folder where files can be renamed, so that ``put`` copies nothing."""
        scratch = self.path / f"{prefix}{os.urandom(4).hex()}"
        scratch.mkdir(parents=True)
        try:
            (scratch / "probe").write_bytes(b"")
            os.rename(scratch / "probe", scratch / "renamed")
            os.unlink(scratch / "renamed")
        except OSError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            if error.errno not in _CANNOT_RENAME:
                raise
            return super().scratch_folder(prefix)
        return scratch


class EagerFile(io.BufferedWriter):
    """A new local file that goes to the disk while it is being written, so that flushing it has little left to do.

    It also stays out of the page cache, where a large save would push out the training data.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(open(path, "wb", buffering=0), buffer_size=2**20)  # noqa: SIM115
        self._unsent_bytes = 0

    def write(self, content: ReadableBuffer, /) -> int:
        count = super().write(content)
        self._unsent_bytes += count
        if self._unsent_bytes >= _WRITEBACK_BYTES and sys.platform == "linux":
            # This starts writing the file's changed pages without waiting, and drops those that have been written.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unsent_bytes = 0
        return count


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class RemoteLocation(Location):
    """A place that fsspec reaches. Nothing here takes a path for a pattern, as fsspec's ``rm`` and ``put`` would."""

    url: str = field(repr=False)
    #: fsspec's file system, and the path within it.
    system: Any = field(compare=False, repr=False)
    path: str

    @staticmethod
    def of(url: str) -> RemoteLocation:
        shown = hide_url_passwords(url)
        try:
            import fsspec
        except ModuleNotFoundError:
            raise DistcoreError(f"{shown} is a URL, which needs fsspec; run: pip install 'distcore[buckets]'") from None
        try:
            # A cached listing would hide what other ranks and jobs have written.
            system, path = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise DistcoreError(f"fsspec cannot open {shown}: {hide_url_passwords(str(error))}") from None
        return RemoteLocation(url.rstrip("/"), system, path.rstrip("/"))

    def __str__(self) -> str:
        return hide_url_passwords(self.url)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> RemoteLocation:
        return RemoteLocation(posixpath.dirname(self.url), self.system, posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> RemoteLocation:
        return RemoteLocation(f"{self.url}/{name}", self.system, f"{self.path}/{name}")

    def for_script(self) -> str:
        return self.url

    def identity(self) -> str:
        return str(self.system.unstrip_protocol(self.path))

    def entries(self) -> dict[str, bool]:
        try:
            found = self.system.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A store lists a file as itself, and may keep an empty object that stands for the folder.
        inner = [entry for entry in found if entry["name"].strip("/") != self.path.strip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry["type"] == "directory" for entry in inner}

    def is_file(self) -> bool:
        try:  # fsspec's isfile() would take a failure of the network for a no
            return bool(self.system.info(self.path)["type"] == "file")
        except FileNotFoundError:
            return False

    def modified(self) -> float:
        return float(self.system.modified(self.path).timestamp())

    def size(self) -> int:
        return int(self.system.size(self.path))

    def open(self) -> BinaryIO:
        file: BinaryIO = self.system.open(self.path, "rb")
        return file

    def create(self) -> BinaryIO:
        self._make_parent()
        file: BinaryIO = self.system.open(self.path, "wb")
        return file

    def mark(self, content: bytes = b"") -> None:
        self._make_parent()
        self.system.pipe_file(self.path, content, mode="create")

    def put(self, file: Path) -> None:
        self._make_parent()
        self.system.put_file(str(file), self.path)
        file.unlink()

    def _make_parent(self) -> None:
        # An object store's paths begin with the bucket. It has no folders, and makedirs() would create that bucket.
        if self.path.startswith("/"):
            self.system.makedirs(self.parent.path, exist_ok=True)

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.rm_file(self.path)

    def delete_folder(self) -> None:
        for name, is_folder in self.entries().items():
            if is_folder:
                (self / name).delete_folder()
            else:
                (self / name).delete()
        if self.path.startswith("/"):
            with contextlib.suppress(OSError):
                self.system.rmdir(self.path)
