"""A copy-on-write view of the file system, kept in a folder so that several processes can share it.

The folder mirrors ``/``, and holds only what has changed. Beside the files that were written, it has two marks, both of
which are symbolic links whose target starts with ``_POINTER``:

- In place of an entry, a pointer says which of the user's files has been moved there. An empty one marks a deletion.
- Inside a folder, under the name ``_ORIGINAL``, it says which of the user's folders shows through.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import shutil
import stat
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

#: The ``os`` module as it was before its functions were replaced.
real = SimpleNamespace(**vars(os))
_POINTER = "distcore-pointer:"
_ORIGINAL = ".distcore-original"
#: The links in these folders stand for open files and the like, and only the kernel can follow them.
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")
_MOST_LINKS = 40


class Place(NamedTuple):
    """A path in the view, which need not exist."""

    #: Absolute, and with no symbolic link before its last part.
    path: str
    #: Where the view's own version is, or would be.
    copy: str
    #: Whether there is such a version.
    is_copied: bool
    #: The user's file that is seen here; or, behind a copied folder, the folder whose entries show through.
    original: str | None = None

    @property
    def is_shared(self) -> bool:
        """Whether it is outside the view, so that changes to it are real."""
        return self.copy == self.path


class Overlay:
    """Finds where a path's content lies, and makes changes in its own folder instead of the user's.

    Args:
        folder: An existing folder, with no symbolic link in its path, that holds the view's state.
        shared: Folders in which changes are real, such as caches.
    """

    def __init__(self, folder: str, shared: Collection[str]) -> None:
        self._folder = folder
        self._tree = os.path.join(folder, "tree")
        self._shared = {folder, *shared, *_KERNEL_FOLDERS}
        self._thread = threading.local()
        with suppress(FileExistsError):
            real.mkdir(self._tree)

    def find(self, path: str, follow: bool = True) -> Place:
        """Resolve an absolute path as the kernel would. ``follow`` is about a link in its last part."""
        places = [Place("/", self._tree, is_copied=True, original="/")]
        names = _names_in_reverse(path)
        links = 0
        while names:
            name = names.pop()
            if name == "..":
                places = places[:-1] or places
                continue
            place = self._child(places[-1], name)
            if place.path in _KERNEL_FOLDERS:
                rest = os.path.join(place.path, *reversed(names))
                return Place(rest, rest, is_copied=True)
            target = _link_target(self.location(place)) if names or follow else None
            if target is None:
                places.append(place)
                continue
            links += 1
            if links > _MOST_LINKS:
                _fail(errno.ELOOP)
            names += _names_in_reverse(target)
            if os.path.isabs(target):
                places = places[:1]
        return places[-1]

    def location(self, place: Place) -> str:
        """The real path from which to read it."""
        if place.is_copied:
            return place.copy
        return place.original or os.path.join(self._folder, "missing")

    def entries(self, place: Place) -> dict[str, os.DirEntry[str]]:
        """A folder's entries by name. One that is a link may be a pointer, which only ``find`` can follow."""
        with real.scandir(self.location(place)) as scan:
            entries = {entry.name: entry for entry in scan}
        if not place.is_copied or place.is_shared:
            return entries
        if place.original:
            with real.scandir(place.original) as scan:
                entries = {entry.name: entry for entry in scan} | entries
        return {
            name: entry
            for name, entry in entries.items()
            if name != _ORIGINAL and not (entry.is_symlink() and _pointer_at(entry.path) == "")
        }

    def for_changing(self, path: str, follow: bool = True, keep_content: bool = True) -> str:
        """The real path of the view's own version of something, which is copied first if need be."""
        with self._locked():
            place = self.find(path, follow)
            if place.is_copied or self._mode(place) is None:
                return self.location(place)
            return self._copy(place, keep_content)

    def for_creating(self, path: str) -> str:
        """The real path at which to create something. Raises FileExistsError if it is there."""
        with self._locked():
            place = self.find(path, follow=False)
            if self._mode(place) is not None:
                _fail(errno.EEXIST)
            self._copy_parent(place)
            if _pointer_at(place.copy) is not None:
                real.unlink(place.copy)
            return place.copy

    def for_writing(self, path: str, keep_content: bool) -> str:
        """The real path at which to write a file, whether or not it is there."""
        with self._locked():
            place = self.find(path)
            if self._mode(place) is None:
                return self.for_creating(place.path)
            return self.for_changing(place.path, keep_content=keep_content)

    def remove(self, path: str, is_folder: bool) -> None:
        """Delete a file, or an empty folder."""
        with self._locked():
            place = self.find(path, follow=False)
            if place.is_shared:
                (real.rmdir if is_folder else real.unlink)(place.path)
                return
            self._require_removable(place, is_folder)
            self._copy_parent(place)
            self._mark_deleted(place)

    def rename(self, source_path: str, target_path: str) -> None:
        """Move a file or a folder, over whatever is there. One of the user's is not copied, but pointed to."""
        with self._locked():
            source = self.find(source_path, follow=False)
            target = self.find(target_path, follow=False)
            is_folder = stat.S_ISDIR(real.lstat(self.location(source)).st_mode)
            if source.path == target.path:
                return
            if target.path.startswith(source.path + "/"):
                _fail(errno.EINVAL)
            if target.is_shared and source.original:
                _fail(errno.EXDEV)  # a pointer means nothing there, and shutil.move copies on this error
            if self._mode(target) is not None:
                self._require_removable(target, is_folder)
            self._copy_parent(source)
            self._copy_parent(target)
            if is_folder or not source.is_copied:
                _discard(target.copy)
            if source.is_copied:
                real.rename(source.copy, target.copy)
            else:
                real.symlink(f"{_POINTER}{source.original}", target.copy)
            if not source.is_shared:
                self._mark_deleted(source)

    def hide(self, path: str) -> None:
        """Delete something of the user's from the view, with all that it holds."""
        with self._locked():
            place = self.find(path, follow=False)
            if place.original and self._mode(place) is not None:
                self._copy_parent(place)
                self._mark_deleted(place)

    def _child(self, parent: Place, name: str) -> Place:
        path = os.path.join(parent.path, name)
        if parent.is_shared or path in self._shared:
            return Place(path, path, is_copied=True)
        copy = self._tree + path
        inherited = parent.original and os.path.join(parent.original, name)
        mode = _mode_at(copy) if parent.is_copied else None
        if mode is None:
            return Place(path, copy, is_copied=False, original=inherited)
        if stat.S_ISDIR(mode):
            return Place(path, copy, is_copied=True, original=_pointer_at(os.path.join(copy, _ORIGINAL)))
        pointer = _pointer_at(copy)
        return Place(path, copy, is_copied=pointer is None, original=pointer or None)

    def _mode(self, place: Place) -> int | None:
        return _mode_at(self.location(place))

    def _require_removable(self, place: Place, is_folder: bool) -> None:
        mode = real.lstat(self.location(place)).st_mode
        if stat.S_ISDIR(mode) != is_folder:
            _fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.entries(place):
            _fail(errno.ENOTEMPTY)

    def _copy_parent(self, place: Place) -> None:
        if place.is_shared:
            return
        parent = self.find(os.path.dirname(place.path))
        if not stat.S_ISDIR(real.stat(self.location(parent)).st_mode):
            _fail(errno.ENOTDIR)
        if not parent.is_copied:
            self._copy(parent, keep_content=True)

    def _copy(self, place: Place, keep_content: bool) -> str:
        """Make the view's own version of a file, link or folder. A device, pipe or socket is used as it is."""
        original = self.location(place)
        status = real.lstat(original)
        draft = self._new_name()  # other processes read without the lock, and must not see half of it
        if stat.S_ISDIR(status.st_mode):
            real.mkdir(draft)
            real.symlink(f"{_POINTER}{original}", os.path.join(draft, _ORIGINAL))
        elif stat.S_ISLNK(status.st_mode):
            real.symlink(real.readlink(original), draft)
        elif stat.S_ISREG(status.st_mode):
            with io.BufferedWriter(io.FileIO(draft, "w")) as copy:
                if keep_content:
                    with io.FileIO(original) as source:
                        shutil.copyfileobj(source, copy)
            real.chmod(draft, stat.S_IMODE(status.st_mode))
            real.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            return original
        self._copy_parent(place)
        _discard(place.copy)
        real.rename(draft, place.copy)
        return place.copy

    def _mark_deleted(self, place: Place) -> None:
        mark = self._new_name()
        real.symlink(_POINTER, mark)
        if stat.S_ISDIR(_mode_at(place.copy) or 0):
            _discard(place.copy)
        real.rename(mark, place.copy)

    def _new_name(self) -> str:
        return os.path.join(self._folder, uuid.uuid4().hex)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other threads and processes from changing the view."""
        if getattr(self._thread, "has_lock", False):
            yield
            return
        with io.FileIO(os.path.join(self._folder, "lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._thread.has_lock = True
            try:
                yield
            finally:
                self._thread.has_lock = False
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile


def _names_in_reverse(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _mode_at(location: str) -> int | None:
    try:
        mode: int = real.lstat(location).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    return mode


def _link_target(location: str) -> str | None:
    try:
        target: str = real.readlink(location)
    except OSError:
        return None
    return target


def _pointer_at(location: str) -> str | None:
    target = _link_target(location)
    if target is None or not target.startswith(_POINTER):
        return None
    return target.removeprefix(_POINTER)


def _discard(location: str) -> None:
    mode = _mode_at(location)
    if mode is None:
        return
    if not stat.S_ISDIR(mode):
        real.unlink(location)
        return
    for name in real.listdir(location):
        _discard(os.path.join(location, name))
    real.rmdir(location)


def _fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))
