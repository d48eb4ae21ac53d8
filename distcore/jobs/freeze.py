"""Read a project's code into a Snapshot."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
import os
import posixpath
import re
import stat
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distcore.errors import ConfigError, SubmitError
from distcore.findings import Finding
from distcore.interfaces.snapshot import METADATA_FILE, Snapshot, SnapshotFile, too_large
from distcore.jobs.credential_files import SOURCE_SUFFIXES, is_credential_path, line_with_password, line_with_token
from distcore.jobs.project import project_files, repository_of

_SKIPPED_FOLDERS = re.compile(r"(^|/)(\.distcore|__pycache__)/")
#: ``python -m`` would look in the working directory first, where the code is not frozen.
_MODULE_RUNNER = "_distcore_run_module.py"
_MODULE_RUNNER_SOURCE = b'''"""Run a module as `python -m` does, but look for it beside this file, in the snapshot."""

import runpy
import sys

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
'''
#: Some file systems keep times to the second, so a file this new could change again and keep its times.
_SETTLING_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class FrozenCode:
    """A snapshot, and what its submitter needs to know of it."""

    snapshot: Snapshot
    #: The file to run, relative to the snapshot. None for an installed module or a program on PATH.
    script: str | None
    warnings: list[Finding]
    #: Each ``FILE:LINE`` of the snapshot that seems to hold a secret.
    secrets: list[str]


@dataclass(frozen=True, kw_only=True)
class _CachedFile:
    """A file as it was last read, and what was found in it."""

    file: SnapshotFile
    #: Whether it is left out, as a file that holds a token and that the job can do without.
    is_credential: bool = False
    #: The line that seems to hold a secret, in a file that is not left out.
    secret_line: int | None = None
    #: The file's identity, size and times when it was read. None if it was too new for those to be trusted.
    signature: tuple[int, ...] | None = None


#: The files of the last snapshot by relative path, so that a sweep reads only those that have changed.
_cache: dict[str, _CachedFile] = {}


def freeze(
    script: str | None, module: str | None, *, limit: int, output_files: Sequence[str], python_path: str = ""
) -> FrozenCode:
    """Freeze the project that holds ``script``, or else the project that holds the working directory."""
    if script is not None and not os.path.exists(script):
        message = f"there is no script {script!r}"
        raise ConfigError(Finding.error("missing-script", "", message, "check the path, or use -m for a module"))
    here = Path.cwd()
    home = project_folder(script)
    root = repository_of(home) or (here if home.is_relative_to(here) else home)
    entry = None if script is None else _relative(os.path.realpath(script), root)
    try:
        read, credentials = _read_project(root, entry, limit, output_files)
    except OSError as error:
        raise SubmitError(f"cannot read {error.filename} for the snapshot: {error.strerror}") from None
    files = [cached.file for cached in read]
    secrets = [f"{cached.file.path}:{cached.secret_line}" for cached in read if cached.secret_line]
    contents = _with_folders(tuple(file.path for file in files))
    if script is not None and entry not in contents:
        message = f"the script {script!r} is not in the snapshot of {root}, which leaves out what git ignores"
        raise ConfigError(Finding.error("missing-script", "", message, "add it with `git add --force`"))
    files = [file if file.link_target is None else _relink(root, file, contents) for file in files]

    directory = _relative(here, root) or "."
    import_folders = _import_folders(root, contents, python_path)
    warnings = [_credentials_warning(credentials)] if credentials else []
    if module is not None:
        entry = posixpath.normpath(f"{directory}/{_MODULE_RUNNER}")
        files.append(SnapshotFile(path=entry, content=_MODULE_RUNNER_SOURCE))
        warnings += _check_module(module, (directory, *import_folders), contents)

    digest = hashlib.sha256(ascii((directory, import_folders)).encode() + b"".join(file.digest for file in files))
    snapshot = Snapshot(
        id=digest.hexdigest()[:20],
        root=root,
        working_directory=directory,
        python_path=import_folders,
        _files=tuple(files),
    )
    return FrozenCode(snapshot=snapshot, script=entry, warnings=warnings, secrets=secrets)


def project_folder(script: str | None) -> Path:
    """The folder whose project a job belongs to. Jobs are often submitted from a scratch folder elsewhere."""
    return Path(script).resolve().parent if script is not None and os.path.exists(script) else Path.cwd()


def _read_project(
    root: Path, script: str | None, limit: int, output_files: Sequence[str]
) -> tuple[list[_CachedFile], list[str]]:
    """Return the files to freeze, and the paths that are left out because they look like credentials."""
    global _cache
    found = project_files(root)
    paths, credentials = _select_by_name(tuple(found), script, tuple(output_files))
    total = sum(found[path].st_size for path in paths)
    if total > limit:
        raise ConfigError(too_large({path: found[path].st_size for path in paths}, total, limit))
    read = {}
    for path in paths:
        try:
            read[path] = _read_file(root, path, found[path])
        except FileNotFoundError:  # a running job has removed or renamed it since it was listed
            continue
    _cache = read
    files = [cached for cached in read.values() if not cached.is_credential]
    return files, [*credentials, *(path for path, cached in read.items() if cached.is_credential)]


@functools.lru_cache(maxsize=1)  # the jobs of a sweep have the same paths
def _select_by_name(
    paths: tuple[str, ...], script: str | None, output_files: tuple[str, ...]
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the paths that belong in a snapshot, and those that would but for having a credential's name."""
    # These files mark virtual environments and earlier snapshots.
    markers = ("/pyvenv.cfg", "/conda-meta/history", f"/{METADATA_FILE}")
    skipped = tuple(path.removesuffix(end) + "/" for end in markers for path in paths if path.endswith(end))
    is_output = re.compile("|".join(map(fnmatch.translate, (*output_files, METADATA_FILE)))).match
    selected: list[str] = []
    credentials: list[str] = []
    for path in sorted(paths):
        if not (path.startswith(skipped) or _SKIPPED_FOLDERS.search(path) or is_output(path.rpartition("/")[2])):
            if path != script and is_credential_path(path):
                credentials.append(path)
            else:
                selected.append(path)
    return selected, credentials


def _read_file(root: Path, path: str, info: os.stat_result) -> _CachedFile:
    signature = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    cached = _cache.get(path)
    if cached is not None and cached.signature == signature:
        return cached
    is_settled = info.st_ctime < time.time() - _SETTLING_SECONDS
    if stat.S_ISLNK(info.st_mode):
        file = SnapshotFile(path=path, link_target=os.readlink(root / path))
    else:
        is_executable = bool(info.st_mode & stat.S_IXUSR)
        file = SnapshotFile(path=path, content=(root / path).read_bytes(), is_executable=is_executable)
    if cached is None or cached.file != file:
        cached = _inspect(file)
    return replace(cached, signature=signature if is_settled else None)


def _inspect(file: SnapshotFile) -> _CachedFile:
    text = file.content.decode("ascii", errors="replace")
    token_line = line_with_token(text)
    if token_line and not (file.path.endswith(SOURCE_SUFFIXES) or file.is_executable):
        return _CachedFile(file=file, is_credential=True)
    return _CachedFile(file=file, secret_line=token_line or line_with_password(file.path, text))


@functools.lru_cache(maxsize=1)
def _with_folders(paths: tuple[str, ...]) -> Collection[str]:
    """The paths, and every folder above them."""
    entries = {".", *paths}
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in entries:
            entries.add(path)
    return entries


def _relink(root: Path, link: SnapshotFile, contents: Collection[str]) -> SnapshotFile:
    """Point a link to frozen code into the snapshot. Any other link, such as one to data, keeps its destination."""
    destination = os.path.realpath(root / link.path)
    if _relative(destination, root) in contents:
        destination = os.path.relpath(destination, (root / link.path).parent)
    return replace(link, link_target=destination)


def _import_folders(root: Path, contents: Collection[str], python_path: str) -> tuple[str, ...]:
    """The project's folders that Python imports from, through PYTHONPATH or an editable install."""
    # The first entry of sys.path is only the folder of the program that is submitting.
    folders = [*_folders_under(root, os.getcwd(), (*python_path.split(os.pathsep), *sys.path[1:]))]
    # The nodes' interpreter may have the project installed even if this interpreter does not.
    if "pyproject.toml" in contents or "setup.py" in contents:
        folders.append("src" if "src" in contents and "src/__init__.py" not in contents else ".")
    return tuple(dict.fromkeys(folder for folder in folders if folder in contents))


@functools.lru_cache(maxsize=1)
def _folders_under(root: Path, here: str, entries: tuple[str, ...]) -> Sequence[str]:
    folders = [_relative(os.path.realpath(os.path.join(here, entry)), root) for entry in entries if entry]
    return [folder for folder in folders if folder is not None]


def _check_module(module: str, folders: Iterable[str], contents: Collection[str]) -> Iterator[Finding]:
    package = module.partition(".")[0]
    candidates = (posixpath.normpath(f"{folder}/{package}{suffix}") for folder in folders for suffix in ("", ".py"))
    if not any(candidate in contents for candidate in candidates):
        message = f"the module {module!r} is not in the snapshot, so it must be installed on the nodes"
        yield Finding.warning("missing-script", "", message, "submit from the folder that holds it")


def _relative(path: str | Path, root: Path) -> str | None:
    relative = os.path.relpath(path, root)
    return None if relative.partition("/")[0] == ".." else relative


def _credentials_warning(paths: Sequence[str]) -> Finding:
    listing = ", ".join(sorted(paths)[:20]) + (f" and {len(paths) - 20} more" if len(paths) > 20 else "")
    message = f"these files look like credentials, and are left out of the snapshot: {listing}"
    hint = "list them in .gitignore, and give the job its credentials through the cluster"
    return Finding.warning("snapshot-credentials", "", message, hint)
