"""The user's project: where it starts, which files it has, and which commit it is at."""

from __future__ import annotations

import os
import stat
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from distcore.errors import SubmitError

_GIT_SECONDS = 120
#: A git hook exports these for its own repository, which need not be the project's.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE")


@dataclass(frozen=True, kw_only=True)
class GitState:
    """The commit that a project is at."""

    commit: str
    #: Whether tracked files had uncommitted edits.
    dirty: bool


def repository_of(folder: Path) -> Path | None:
    return next((candidate for candidate in (folder, *folder.parents) if _is_repository(candidate)), None)


def git_state(folder: Path) -> GitState | None:
    """Return None outside a repository, before its first commit, or if git fails. The job is submitted anyway."""
    if repository_of(folder) is None:
        return None
    try:
        lines = _git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
    except SubmitError:
        return None
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "(initial)")
    dirty = any(not line.startswith("#") for line in lines)
    return None if commit == "(initial)" else GitState(commit=commit, dirty=dirty)


def project_files(root: Path) -> dict[str, os.stat_result]:
    """The status of each file and link under ``root`` that git does not ignore, by its relative path."""
    paths: Iterable[str]
    if _is_repository(root):
        paths = filter(None, _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"))
    else:
        paths = _walk(root)
    files = {}
    prefix = os.path.join(root, "")
    for path in paths:
        try:
            info = os.lstat(prefix + path)
        except (FileNotFoundError, NotADirectoryError):  # deleted, but still in git's index
            continue
        if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            files[path] = info
        elif _is_repository(root / path):  # git lists a submodule or a nested repository as one entry
            files |= {os.path.join(path, inner): status for inner, status in project_files(root / path).items()}
    return files


def _is_repository(folder: Path) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _walk(root: Path) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root):
        links = [name for name in subfolders if os.path.islink(os.path.join(folder, name))]
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (os.path.relpath(os.path.join(folder, name), root) for name in (*files, *links))


def _git(folder: Path, *arguments: str) -> str:
    environ = None
    if any(name in os.environ for name in _HOOK_VARIABLES):
        environ = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SubmitError(f"a snapshot of {folder} needs git, to know which files are ignored: {error}") from None
    if done.returncode:
        raise SubmitError(f"git cannot list the files of {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
