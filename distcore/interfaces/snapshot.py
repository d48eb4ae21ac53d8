"""A frozen copy of a project's code, and the ways in which it reaches the nodes."""

from __future__ import annotations

import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from distcore.errors import LaunchError
from distcore.findings import Finding

FORMAT_VERSION = 1
METADATA_FILE = ".distcore-snapshot.json"


@dataclass(frozen=True, kw_only=True)
class SnapshotFile:
    """One file or symbolic link of a snapshot."""

    path: str
    content: bytes = field(default=b"", repr=False)
    is_executable: bool = False
    #: Set for a symbolic link.
    link_target: str | None = None

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(ascii((self.path, self.is_executable, self.link_target)).encode() + self.content).digest()


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A project's code as it was when a job was submitted. It is held in memory until a target delivers it."""

    #: A digest of the content, so that jobs with the same code can share one copy.
    id: str
    #: The project's folder on the submitting machine.
    root: Path = field(compare=False)
    #: The folder that the job was submitted from, relative to ``root``.
    working_directory: str = field(compare=False)
    #: The folders to put in front of ``PYTHONPATH``, relative to ``root``.
    python_path: tuple[str, ...] = field(compare=False)
    _files: tuple[SnapshotFile, ...] = field(compare=False, repr=False)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Create ``folder`` with the files in one atomic step, unless it exists already."""
        if not os.path.isdir(folder):
            with _creating(Path(folder)) as draft:
                _write_missing_files(self, draft)
        elif not os.path.exists(os.path.join(folder, METADATA_FILE)):
            # A scratch file system's purge deletes the files that nobody reads, such as this one, and keeps folders.
            _write_missing_files(self, Path(folder))

    def archive(self) -> bytes:
        """The files as a ``.tar.gz``, for ``Snapshot.enter`` on a node."""
        return _archive(self)

    def too_large(self, size: int, limit: int) -> Finding:
        """The error for a target that would need ``size`` bytes for this snapshot. It names the largest files."""
        return too_large({file.path: len(file.content) for file in self._files}, size, limit)

    @staticmethod
    def enter(
        archive: str | os.PathLike[str], folder: str | os.PathLike[str], *, change_directory: bool = True
    ) -> None:
        """On a node, unpack ``archive`` as ``folder``, and set ``PYTHONPATH`` for the processes that this one starts.

        With ``change_directory``, also move to the snapshot's working directory. Whatever the previous directory has
        and the snapshot lacks, such as data, is linked into it, so that relative paths find both.
        """
        root = Path(folder)
        try:
            if not root.is_dir():
                with _creating(root) as draft, tarfile.open(archive) as tar:
                    # The archive is trusted, and its links may be absolute.
                    tar.extraction_filter = lambda member, _: member
                    tar.extractall(draft)
            metadata = json.loads((root / METADATA_FILE).read_bytes())
            if metadata["version"] != FORMAT_VERSION:
                raise LaunchError("the job's snapshot is from a newer distcore; upgrade distcore in the image")
            if change_directory:
                directory = root / metadata["working_directory"]
                directory.mkdir(parents=True, exist_ok=True)
                _link_missing_entries(Path.cwd(), directory)
                os.chdir(directory)
        except (OSError, tarfile.TarError) as error:
            raise LaunchError(f"cannot unpack the job's snapshot {os.fspath(archive)} as {root}: {error}") from None
        folders = [*(str(root / name) for name in metadata["python_path"]), os.environ.get("PYTHONPATH", "")]
        if any(folders):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def too_large(sizes: dict[str, int], size: int, limit: int) -> Finding:
    largest = sorted(sizes, key=lambda path: -sizes[path])[:5]
    listing = ", ".join(f"{path} ({_readable(sizes[path])})" for path in largest)
    message = f"the snapshot is {_readable(size)}, and the limit is {_readable(limit)}; its largest files: {listing}"
    hint = (
        "move data and outputs elsewhere, or list them in .gitignore "
        "(tracked files also need `git rm --cached`, and a folder outside a repository needs `git init`)"
    )
    return Finding.error("snapshot-too-large", "", message, hint)


def _readable(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _with_metadata(snapshot: Snapshot) -> list[SnapshotFile]:
    metadata = {
        "version": FORMAT_VERSION,
        "working_directory": snapshot.working_directory,
        "python_path": snapshot.python_path,
    }
    return [*snapshot._files, SnapshotFile(path=METADATA_FILE, content=json.dumps(metadata).encode())]


def _write_missing_files(snapshot: Snapshot, folder: Path) -> None:
    for file in _with_metadata(snapshot):
        path = folder / file.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            if file.link_target is not None:
                path.symlink_to(file.link_target)
                continue
            mode = 0o555 if file.is_executable else 0o444  # read-only, since jobs with the same code share this copy
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as output:
                output.write(file.content)


@functools.lru_cache(maxsize=1)  # the jobs of a sweep have the same snapshot
def _archive(snapshot: Snapshot) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for file in _with_metadata(snapshot):
            member = tarfile.TarInfo(file.path)
            member.size = len(file.content)
            member.mode = 0o755 if file.is_executable else 0o644
            if file.link_target is not None:
                member.type = tarfile.SYMTYPE
                member.linkname = file.link_target
            tar.addfile(member, io.BytesIO(file.content))
    return gzip.compress(stream.getvalue(), compresslevel=6, mtime=0)


@contextlib.contextmanager
def _creating(folder: Path) -> Iterator[Path]:
    """Fill a draft and rename it to ``folder``. Another process may get there first, with the same content."""
    draft = folder.with_name(f".{folder.name}-{os.urandom(6).hex()}")
    draft.mkdir(parents=True)
    try:
        yield draft
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _link_missing_entries(source: Path, folder: Path) -> None:
    if source.resolve() == folder.resolve() or not os.access(source, os.R_OK):
        return
    for entry in source.iterdir():
        own = folder / entry.name
        if entry.name == "__pycache__":
            continue
        if own.is_symlink():
            if not own.exists():  # it points to data on the submitting machine
                own.unlink(missing_ok=True)
        elif own.is_dir() and _leads_to_a_volume(entry) and not _holds_code(own):
            shutil.rmtree(own)  # what the job writes there must reach the volume
        elif own.is_dir() and entry.is_dir():
            _link_missing_entries(entry, own)
        with contextlib.suppress(FileExistsError):
            own.symlink_to(entry)


def _leads_to_a_volume(path: Path) -> bool:
    """Whether ``path`` is a mount point or a link. Links in the root folder, such as /bin, belong to the system."""
    return os.path.ismount(path) or (path.is_symlink() and path.parent != Path("/"))


def _holds_code(folder: Path) -> bool:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return any(path.suffix in (".py", ".sh") or path.stat().st_mode & 0o100 for path in files)
