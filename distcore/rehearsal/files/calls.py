"""Stand-ins for ``open`` and for the functions of ``os`` that take a path, which work on an Overlay."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from distcore.rehearsal.files.overlay import Overlay, real

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_real_open = io.open
#: The functions that need only another path. Some systems lack some of them.
_READING = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGING = (
    "chmod",
    "lchmod",
    "chown",
    "lchown",
    "chflags",
    "lchflags",
    "utime",
    "truncate",
    "setxattr",
    "removexattr",
)
_CREATING = ("mkdir", "mkfifo", "mknod")
_NEVER_FOLLOWING = ("lstat", "readlink", "lchmod", "lchown", "lchflags")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class Calls:
    """One process's use of an Overlay. Each method takes the arguments of the function that it is named after."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay
        self._cwd: str = real.getcwd()
        #: The paths of the folders that have been opened, by device and inode, for calls that pass a descriptor.
        self._open_folders: dict[tuple[int, int], str] = {}

    def replacements(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """Each real function, with its stand-in."""
        by_name: dict[str, Callable[..., Any]] = {
            "open": self.open_descriptor,
            "listdir": self.listdir,
            "scandir": self.scandir,
            "remove": self.unlink,
            "unlink": self.unlink,
            "rmdir": self.rmdir,
            "rename": self.rename,
            "replace": self.rename,
            "symlink": self.symlink,
            "link": self.link,
            "chdir": self.chdir,
            "fchdir": self.chdir,
            "getcwd": self.getcwd,
        }
        for name in (*_READING, *_CHANGING, *_CREATING):
            if hasattr(real, name):
                by_name[name] = _WithOtherPath(self, name)
        return {_real_open: self.open} | {getattr(real, name): function for name, function in by_name.items()}

    def absolute(self, path: AnyPath | int, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            return self.absolute(".", path)
        text = os.fsdecode(path)
        if not text:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        if dir_fd is None or os.path.isabs(text):
            return os.path.join(self._cwd, text)
        status = os.fstat(dir_fd)
        if not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        folder = self._open_folders.get((status.st_dev, status.st_ino))
        if folder is None:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))  # native code has opened it
        return os.path.join(folder, text)

    def open(
        self,
        file: AnyPath | int,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Callable[[str, int], int] | None = None,
    ) -> Any:
        opener = opener or partial(self.open_descriptor, mode=0o666)
        return _real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)

    def open_descriptor(self, path: AnyPath, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        overlay = self.overlay
        follow = not flags & os.O_NOFOLLOW
        keep_content = not flags & os.O_TRUNC
        with _naming(path):
            absolute = self.absolute(path, dir_fd)
            if flags & os.O_CREAT and flags & os.O_EXCL:
                location = overlay.for_creating(absolute)
            elif flags & os.O_CREAT:
                location = overlay.for_writing(absolute, keep_content)
            elif flags & _WRITING_FLAGS:
                location = overlay.for_changing(absolute, follow, keep_content)
            else:
                location = overlay.location(overlay.find(absolute, follow))
            descriptor: int = real.open(location, flags, mode)
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            self._open_folders[status.st_dev, status.st_ino] = absolute
        return descriptor

    def listdir(self, path: AnyPath | int | None = None) -> list[Any]:
        return [entry.name for entry in self.scandir(path)]

    def scandir(self, path: AnyPath | int | None = None) -> _Scan:
        path = "." if path is None else path
        with _naming(path):
            folder = self.absolute(path)
            entries = self.overlay.entries(self.overlay.find(folder))
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return _Scan(_Entry(entry, folder, prefix) for entry in entries.values())

    def unlink(self, path: AnyPath, *, dir_fd: int | None = None) -> None:
        with _naming(path):
            self.overlay.remove(self.absolute(path, dir_fd), is_folder=False)

    def rmdir(self, path: AnyPath, *, dir_fd: int | None = None) -> None:
        with _naming(path):
            self.overlay.remove(self.absolute(path, dir_fd), is_folder=True)

    def rename(
        self, src: AnyPath, dst: AnyPath, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with _naming(src, dst):
            self.overlay.rename(self.absolute(src, src_dir_fd), self.absolute(dst, dst_dir_fd))

    def symlink(
        self, src: AnyPath, dst: AnyPath, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        with _naming(src, dst):
            real.symlink(src, self.overlay.for_creating(self.absolute(dst, dir_fd)))

    def link(
        self,
        src: AnyPath,
        dst: AnyPath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        with _naming(src, dst):
            source = self.overlay.for_changing(self.absolute(src, src_dir_fd), follow_symlinks)
            real.link(source, self.overlay.for_creating(self.absolute(dst, dst_dir_fd)))

    def chdir(self, path: AnyPath | int) -> None:
        with _naming(path):
            place = self.overlay.find(self.absolute(path))
            real.chdir(place.original or self.overlay.location(place))  # native code reads from the real folder
        self._cwd = place.path

    def getcwd(self) -> str:
        return self._cwd


class _WithOtherPath:
    """Calls a function of ``os`` with the real path in place of its first argument."""

    def __init__(self, calls: Calls, name: str) -> None:
        self._calls = calls
        self._function = getattr(real, name)
        self.__name__ = name

    def __call__(self, path: AnyPath | int, *arguments: Any, dir_fd: int | None = None, **keywords: Any) -> Any:
        if isinstance(path, int):
            return self._function(path, *arguments, **keywords)
        follow = keywords.get("follow_symlinks", self.__name__ not in _NEVER_FOLLOWING)
        try:
            with _naming(path):
                location = self._locate(self._calls.absolute(path, dir_fd), follow)
                return self._function(
                    os.fsencode(location) if isinstance(path, bytes) else location, *arguments, **keywords
                )
        except OSError:
            if self.__name__ == "access":  # the only one that answers instead of raising
                return False
            raise

    def _locate(self, path: str, follow: bool) -> str:
        overlay = self._calls.overlay
        if self.__name__ in _CREATING:
            return overlay.for_creating(path)
        if self.__name__ in _CHANGING:
            return overlay.for_changing(path, follow)
        return overlay.location(overlay.find(path, follow))


class _Entry:
    """An ``os.DirEntry`` whose path is the one that the script knows."""

    def __init__(self, entry: os.DirEntry[str], folder: str, prefix: Any) -> None:
        self._entry = entry
        self._absolute = os.path.join(folder, entry.name)
        self.name: Any = os.fsencode(entry.name) if isinstance(prefix, bytes) else entry.name
        self.path: Any = os.path.join(prefix, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and os.path.islink(self._absolute)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if not self._entry.is_symlink():
            return self._entry.is_dir()
        return os.path.isdir(self._absolute) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if not self._entry.is_symlink():
            return self._entry.is_file()
        return os.path.isfile(self._absolute) and (follow_symlinks or not self.is_symlink())


class _Scan:
    """What ``os.scandir`` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@contextmanager
def _naming(path: AnyPath | int, second: AnyPath | None = None) -> Iterator[None]:
    """Make an error name the script's own paths."""
    try:
        yield
    except OSError as error:
        error.filename = path if isinstance(path, int) else os.fspath(path)
        if second is not None:
            error.filename2 = os.fspath(second)
        raise
