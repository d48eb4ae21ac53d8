"""Saved models: the servers' own files, or one file of arrays where the trainer holds the parameters."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import distcore
from distcore_paddle.parameter_server.folders import REMOTE

_FILE = "parameters.npz"
_VERSION_KEY = "distcore_format"
_VERSION = 1


def require_local(folder: str) -> None:
    if folder.startswith(REMOTE):
        raise distcore.DistcoreError(
            f"here the trainer writes the model itself, and needs a local folder, not {folder}"
        )


def write_arrays(folder: str, arrays: Mapping[str, NDArray[Any]]) -> None:
    require_local(folder)
    os.makedirs(folder, exist_ok=True)
    entries: dict[str, Any] = {**arrays, _VERSION_KEY: _VERSION}
    with distcore.Export.to(os.path.join(folder, _FILE)) as export:
        np.savez(export.path, **entries)


def read_arrays(folder: str, like: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Read the saved array for each name in ``like``. The shapes must match."""
    path = os.path.join(folder, _FILE)
    if not os.path.isfile(path):
        raise distcore.DistcoreError(f"{folder} has no {_FILE}; give a folder that was saved in this mode")
    with np.load(path) as file:
        arrays = dict(file)
    if arrays.get(_VERSION_KEY) != _VERSION:
        raise distcore.DistcoreError(f"{path} is not of format version {_VERSION}; upgrade distcore-paddle")
    for name, own in like.items():
        if name not in arrays or arrays[name].shape != own.shape:
            raise distcore.DistcoreError(f"{path} has no {name} of shape {own.shape}; it was saved from another model")
    return {name: arrays[name] for name in like}


def require_plain_name(folder: str) -> None:
    if not re.fullmatch(r"[\w@%+=:,./-]+", folder):
        raise distcore.DistcoreError(
            f"Paddle's servers put {folder!r} into shell commands unquoted; "
            "choose a folder whose path has no spaces or special characters"
        )


def require_tables(folder: str, files: Mapping[int, int | None]) -> None:
    """Raise unless the folder has every table, since a server silently skips one that is missing or differs.

    ``files`` has each table's number of files, where that is fixed.
    """
    require_plain_name(folder)
    if folder.startswith(REMOTE):
        return
    for table, wanted in files.items():
        path = os.path.join(folder, f"{table:03}")
        found = len(os.listdir(path)) if os.path.isdir(path) else 0
        if not found:
            raise distcore.DistcoreError(f"{path} holds no table; give a folder where this model's servers saved")
        if wanted not in (None, found):
            message = f"{path} has {found} shards, but the table has {wanted}; set its shard_num to {found}"
            raise distcore.DistcoreError(message)
