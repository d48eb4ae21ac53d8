"""Divert what is written to a bucket through fsspec. This module is imported only once the script imports fsspec."""

from __future__ import annotations

import errno
import os
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

from distcore.rehearsal.files.keys import ChangedKeys

#: Local files are diverted already, and the others cannot be changed or do not outlast the process.
_LEFT_ALONE = ("file", "http", "https", "memory", "data")
_WRITING = (
    *("open", "touch", "pipe", "pipe_file", "put", "put_file", "copy", "cp_file", "mv"),
    *("rm", "rm_file", "mkdir", "makedirs", "rmdir"),
)
_READING = (
    *("ls", "walk", "find", "glob", "du", "expand_path", "info", "exists", "isdir", "isfile", "size", "sizes"),
    *("cat", "cat_file", "cat_ranges", "get", "get_file", "modified"),
)


def divert(folder: Path) -> None:
    """From now on, each remote file system that is made keeps its changes in ``folder``."""
    metaclass: Any = type(AbstractFileSystem)
    make = metaclass.__call__

    def make_diverted(cls: type[AbstractFileSystem], *arguments: Any, **keywords: Any) -> AbstractFileSystem:
        remote = make(cls, *arguments, **keywords)
        protocol = remote.protocol if isinstance(remote.protocol, str) else remote.protocol[0]
        # A cache or an archive reaches its files through another file system, which is diverted itself.
        is_layer = "fo" in vars(remote) or isinstance(vars(remote).get("fs"), AbstractFileSystem)
        if cls is _Changes or protocol in _LEFT_ALONE or is_layer:
            return remote
        return _with_changes(remote, _Changes(remote, ChangedKeys(folder / protocol)))

    metaclass.__call__ = make_diverted


def _with_changes(remote: AbstractFileSystem, changes: _Changes) -> AbstractFileSystem:
    """A twin of ``remote``, of the class that the script asked for, with methods that go to ``changes``."""

    def reading(name: str) -> Any:
        def read(*arguments: Any, **keywords: Any) -> Any:
            return getattr(changes if changes.keys.folder.exists() else remote, name)(*arguments, **keywords)

        return read

    twin = object.__new__(type(remote))
    vars(twin).update(vars(remote))
    vars(twin).update({name: getattr(changes, name) for name in _WRITING})
    vars(twin).update({name: reading(name) for name in _READING})
    return twin


class _Changes(AbstractFileSystem):  # type: ignore[misc]
    """A remote store as it would be after the script's changes."""

    cachable = False

    def __init__(self, remote: AbstractFileSystem, keys: ChangedKeys) -> None:
        super().__init__()
        self._remote = remote
        self.keys = keys
        self.protocol = remote.protocol
        self.root_marker = remote.root_marker
        self._strip_protocol = remote._strip_protocol
        self._parent = remote._parent

    def ls(self, path: str, detail: bool = True, **keywords: Any) -> list[Any]:
        key = self._strip_protocol(path)
        prefix = key.rstrip("/") + "/"
        try:
            listed = self._remote.ls(key, detail=True)
        except FileNotFoundError:
            listed = []
        entries = {entry["name"]: entry for entry in listed if not self._is_deleted(entry)}
        for written in self.keys.written():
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
        if self.keys.content(key).is_file():
            status = self.keys.content(key).stat()
            return {"name": key, "size": status.st_size, "type": "file", "ETag": str(status.st_mtime_ns)}
        if any(written.startswith(key.rstrip("/") + "/") for written in self.keys.written()):
            return {"name": key, "size": 0, "type": "directory"}
        entry: dict[str, Any] = self._remote.info(key)
        if self._is_deleted(entry):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return entry

    def modified(self, path: str) -> Any:
        local = self.keys.content(self._strip_protocol(path))
        if local.exists():
            return datetime.fromtimestamp(local.stat().st_mtime, timezone.utc)
        return self._remote.modified(self.info(path)["name"])

    def _is_deleted(self, entry: dict[str, Any]) -> bool:
        if entry["type"] != "directory":
            return self.keys.is_deleted(entry["name"])
        deleted = set(self.keys.deleted())
        prefix = entry["name"].rstrip("/") + "/"
        return any(key.startswith(prefix) for key in deleted) and deleted.issuperset(self._remote.find(entry["name"]))

    def _open(self, path: str, mode: str = "rb", **keywords: Any) -> Any:
        local = self.keys.content(path)
        if mode == "rb" and not local.exists():
            if self.keys.is_deleted(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            options = {name: value for name, value in keywords.items() if value is not None}
            return self._remote.open(path, mode, **options)
        if "x" in mode and self.exists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if "w" not in mode and not local.exists() and self.exists(path):
            self.keys.for_writing(path).write_bytes(self._remote.cat_file(path))
        file: Any = open(self.keys.for_writing(path), mode)  # noqa: SIM115
        file.size = local.stat().st_size  # fsspec's own methods expect it of a file
        return file

    def cp_file(self, path1: str, path2: str, **keywords: Any) -> None:
        if self.isfile(path1):
            self.pipe_file(path2, self.cat_file(path1))
        else:
            self.info(path1)  # raises unless it is a prefix, which needs no copy

    def _rm(self, path: str) -> None:
        self.keys.delete(self._strip_protocol(path))
