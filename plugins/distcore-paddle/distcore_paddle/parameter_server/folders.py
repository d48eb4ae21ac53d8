"""The names of the folders that parameter-server jobs save into."""

from __future__ import annotations

import os

Folder = str | os.PathLike[str]
#: The prefixes of folders that the servers reach through ``fs_client``.
REMOTE = ("hdfs:", "afs:")


def folder_name(folder: Folder) -> str:
    """An absolute path, since the servers may have another working folder."""
    name = os.fspath(folder)
    return name if name.startswith(REMOTE) else os.path.abspath(name)
