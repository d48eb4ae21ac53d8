"""Divert what is written to a bucket through fsspec. This module is imported only once the script imports fsspec."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

from fsspec import AbstractFileSystem

#: Local files are diverted already, and the others cannot be changed or do not outlast the process.
_LEFT_ALONE = ("file", "http", "https", "memory", "data")
_WRITING = (
    *("open", "touch", "pipe", "pipe_file", "put", "put_file", "copy", "cp_file", "mv"),
    *("rm", "rm_file", "mkdir", "makedirs", "rmdir"),
)
_READING = (
    *("ls", "walk", "find", "glob", "du", "expand_path", "info", "exists", "isdir", "isfile", "size", "sizes"),
    *("cat", "cat_file", "cat_ranges", "get", "get_file"),
)


def divert(folder: str) -> None:
    """From now on, each remote file system that is made keeps its changes in ``folder``."""
    metaclass: Any = type(AbstractFileSystem)
    make = metaclass.__call__

    def make_diverted(cls: type[AbstractFileSystem], *arguments: Any, **keywords: Any) -> AbstractFileSystem:
        remote = make(cls, *arguments, **keywords)
        protocol = remote.protocol if isinstance(remote.protocol, str) else remote.protocol[0]
        # A cache or an archive reaches its files through another file system, which is diverted itself.
        is_layer = any(name in vars(remote) for name in ("fs", "fo"))
        if cls is _Changes or protocol in _LEFT_ALONE or is_layer:
            return remote
        return _with_changes(remote, _Changes(remote, Path(folder, protocol)))

    metaclass.__call__ = make_diverted


def _with_changes(remote: AbstractFileSystem, changes: _Changes) -> AbstractFileSystem:
    """A twin of ``remote``, of the class that the script asked for, with methods that go to ``changes``."""

    def reading(name: str) -> Any:
        def read(*arguments: Any, **keywords: Any) -> Any:
            return getattr(changes if changes.folder.exists() else remote, name)(*arguments, **keywords)

        return read

    twin = object.__new__(type(remote))
    vars(twin).update(vars(remote))
    vars(twin).update({name: getattr(changes, name) for name in _WRITING})
    vars(twin).update({name: reading(name) for name in _READING})
    return twin


class _Changes(AbstractFileSystem):  # type: ignore[misc]
    """A remote store as it would be after the script's changes. Each changed key is one local file."""

    cachable = False

    def __init__(self, remote: AbstractFileSystem, folder: Path) -> None:
        super().__init__()
        self._remote = remote
        self.folder = folder
        self.protocol = remote.protocol
        self.root_marker = remote.root_marker
        self._strip_protocol = remote._strip_protocol
        self._parent = remote._parent

    def _local(self, kind: str, key: str) -> Path:
        return self.folder / kind / quote(key, safe="")

    def _keys(self, kind: str) -> list[str]:
        return [unquote(file.name) for file in self.folder.glob(f"{kind}/*")]

    def ls(self, path: str, detail: bool = True, **keywords: Any) -> list[Any]:
        key = self._strip_protocol(path)
        prefix = key.rstrip("/") + "/"
        try:
            listed = self._remote.ls(key, detail=True)
        except FileNotFoundError:
            listed = []
        entries = {entry["name"]: entry for entry in listed if not self._is_deleted(entry)}
        for written in self._keys("written"):
            name, slash, _ = written.removeprefix(prefix).partition("/")
            if written == key or (written.startswith(prefix) and not slash):
                entries[written] = self.info(written)
            elif written.startswith(prefix):
                entries[prefix + name] = {"name": prefix + name, "size": 0, "type": "directory"}
        if not entries and self._parent(key).strip("/"):  # a prefix exists only while it has a key, unlike a bucket
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return [entries[name] if detail else name for name in sorted(entries)]

    def info(self, path: str, **keywords: Any) -> dict[str, Any]:
        key = self._strip_protocol(path)
        if self._local("written", key).is_file():
            status = self._local("written", key).stat()
            return {"name": key, "size": status.st_size, "type": "file", "ETag": str(status.st_mtime_ns)}
        if any(written.startswith(key.rstrip("/") + "/") for written in self._keys("written")):
            return {"name": key, "size": 0, "type": "directory"}
        entry: dict[str, Any] = self._remote.info(key)
        if self._is_deleted(entry):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return entry

    def _is_deleted(self, entry: dict[str, Any]) -> bool:
        deleted = set(self._keys("deleted"))
        if entry["type"] != "directory":
            return entry["name"] in deleted
        prefix = entry["name"].rstrip("/") + "/"
        return any(key.startswith(prefix) for key in deleted) and deleted.issuperset(self._remote.find(entry["name"]))

    def _open(self, path: str, mode: str = "rb", **keywords: Any) -> IO[bytes]:
        local = self._local("written", path)
        if mode == "rb" and not local.exists():
            if self._local("deleted", path).exists():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            options = {name: value for name, value in keywords.items() if value is not None}
            remote_file: IO[bytes] = self._remote.open(path, mode, **options)
            return remote_file
        local.parent.mkdir(parents=True, exist_ok=True)
        if "x" in mode and self.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if "w" not in mode and not local.exists() and self.exists(path):
            local.write_bytes(self._remote.cat_file(path))
        file: Any = open(local, mode)  # noqa: SIM115
        file.size = local.stat().st_size  # fsspec's own methods expect it of a file
        return file  # type: ignore[no-any-return]

    def cp_file(self, path1: str, path2: str, **keywords: Any) -> None:
        if self.isfile(path1):
            self.pipe_file(path2, self.cat_file(path1))
        else:
            self.info(path1)  # raises unless it is a prefix, which needs no copy

    def _rm(self, path: str) -> None:
        key = self._strip_protocol(path)
        mark = self._local("deleted", key)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
        self._local("written", key).unlink(missing_ok=True)
