"""Read a project's code into a Snapshot."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import posixpath
import re
import stat
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from distcore.errors import ConfigError, SubmitError
from distcore.findings import Finding
from distcore.jobs.credentials import is_credential_content, is_credential_path
from distcore.jobs.project import project_files, repository_of
from distcore.jobs.snapshot import METADATA_FILE, Snapshot, SnapshotFile, too_large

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
    snapshot: Snapshot
    #: The file to run, relative to the snapshot. None for an installed module or a program on PATH.
    script: str | None
    warnings: list[Finding]


@dataclass(frozen=True, kw_only=True)
class _CachedFile:
    signature: tuple[int, ...] | None
    content: bytes
    digest: bytes
    is_credential: bool


#: The files of the last snapshot by absolute path, so that a sweep reads each only once.
_cache: dict[str, _CachedFile] = {}


def freeze(
    script: str | None, module: str | None, *, limit: int, output_files: Sequence[str], python_path: str = ""
) -> FrozenCode:
    """Freeze the project that holds ``script``, or else the one that holds the working directory."""
    here = Path.cwd().resolve()
    if script is not None and not os.path.exists(script):
        message = f"there is no script {script!r}"
        raise ConfigError(Finding.error("missing-script", "", message, "check the path, or use -m for a module"))
    script_path = None if script is None else Path(script).resolve()
    home = project_folder(script)
    root = repository_of(home) or (here if home.is_relative_to(here) else home)
    try:
        found = _list_files(root, output_files)
        credentials = [path for path in found if is_credential_path(path) and root / path != script_path]
        found = {path: info for path, info in found.items() if path not in credentials}
        sizes = {path: info.st_size for path, info in found.items()}
        if sum(sizes.values()) > limit:
            raise ConfigError(too_large(sizes, sum(sizes.values()), limit))
        read = _read_files(root, found)
    except OSError as error:
        raise SubmitError(f"cannot read {error.filename} for the snapshot: {error.strerror}") from None
    credentials += [path for path, file in read.items() if file.is_credential]
    paths = [path for path in found if path not in credentials]
    contents = {".", *paths, *_folders_of(paths)}
    files = [
        SnapshotFile(path=path, content=read[path].content, is_executable=bool(found[path].st_mode & stat.S_IXUSR))
        if path in read
        else SnapshotFile(path=path, link_target=_link_target(root, path, contents))
        for path in paths
    ]

    directory = _relative(here, root) or "."
    import_folders = _import_folders(root, contents, python_path)
    entry = _relative(script_path, root) if script_path else None
    if script is not None and entry not in contents:
        message = f"the script {script!r} is not in the snapshot of {root}, which leaves out what git ignores"
        raise ConfigError(Finding.error("missing-script", "", message, "add it with `git add --force`"))
    warnings = [_credentials_warning(credentials)] if credentials else []
    if module is not None:
        entry = posixpath.normpath(f"{directory}/{_MODULE_RUNNER}")
        files.append(SnapshotFile(path=entry, content=_MODULE_RUNNER_SOURCE))
        package = module.partition(".")[0]
        candidates = [
            f"{folder}/{package}{suffix}" for folder in (directory, *import_folders) for suffix in ("", ".py")
        ]
        if contents.isdisjoint(map(posixpath.normpath, candidates)):
            message = f"the module {module!r} is not in the snapshot, so it must be installed on the nodes"
            warnings.append(Finding.warning("missing-script", "", message, "submit from the folder that holds it"))

    digest = hashlib.sha256(ascii((directory, import_folders)).encode())
    for file in files:
        digest.update(ascii((file.path, file.is_executable, file.link_target)).encode())
        digest.update(read[file.path].digest if file.path in read else file.content)
    snapshot = Snapshot(
        id=digest.hexdigest()[:20],
        root=root,
        working_directory=directory,
        python_path=import_folders,
        _files=tuple(files),
    )
    return FrozenCode(snapshot=snapshot, script=entry, warnings=warnings)


def project_folder(script: str | None) -> Path:
    """The folder whose project a job belongs to. Jobs are often submitted from a scratch folder elsewhere."""
    return Path(script).resolve().parent if script is not None and os.path.exists(script) else Path.cwd().resolve()


def _list_files(root: Path, output_files: Sequence[str]) -> dict[str, os.stat_result]:
    found = dict(project_files(root))
    # These files mark virtual environments and earlier snapshots.
    markers = ("/pyvenv.cfg", "/conda-meta/history", f"/{METADATA_FILE}")
    skipped = tuple(path.removesuffix(end) + "/" for end in markers for path in found if path.endswith(end))
    is_output = re.compile("|".join(map(fnmatch.translate, (*output_files, METADATA_FILE)))).match
    return {
        path: found[path]
        for path in sorted(found)
        if not (path.startswith(skipped) or _SKIPPED_FOLDERS.search(path) or is_output(path.rpartition("/")[2]))
    }


def _read_files(root: Path, found: dict[str, os.stat_result]) -> dict[str, _CachedFile]:
    global _cache
    read, settled_before = {}, time.time() - _SETTLING_SECONDS
    for path, info in found.items():
        if stat.S_ISLNK(info.st_mode):
            continue
        signature = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        file = _cache.get(f"{root}/{path}")
        if file is None or file.signature != signature:
            content = (root / path).read_bytes()
            is_same = file is not None and file.content == content
            file = _CachedFile(
                signature=signature if info.st_ctime < settled_before else None,
                content=content,
                digest=hashlib.sha256(content).digest(),
                is_credential=file.is_credential if file and is_same else is_credential_content(path, content),
            )
        read[path] = file
    _cache = {f"{root}/{path}": file for path, file in read.items()}
    return read


def _folders_of(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def _link_target(root: Path, path: str, contents: Collection[str]) -> str:
    """A link to frozen code points into the snapshot. Any other, such as one to data, keeps its destination."""
    destination = Path(os.path.realpath(root / path))
    is_frozen = _relative(destination, root) in contents
    return os.path.relpath(destination, (root / path).parent) if is_frozen else str(destination)


def _import_folders(root: Path, contents: Collection[str], python_path: str) -> tuple[str, ...]:
    """The project's folders that Python imports from, through PYTHONPATH or an editable install."""
    # The first entry of sys.path is only the folder of the program that is submitting.
    entries = [entry for entry in (*python_path.split(os.pathsep), *sys.path[1:]) if entry]
    folders = [_relative(os.path.realpath(entry), root) for entry in entries]
    # The nodes' interpreter may have the project installed even if this one does not.
    if "pyproject.toml" in contents or "setup.py" in contents:
        folders.append("src" if "src" in contents and "src/__init__.py" not in contents else ".")
    return tuple(dict.fromkeys(folder for folder in folders if folder is not None and folder in contents))


def _relative(path: str | Path, root: Path) -> str | None:
    relative = os.path.relpath(path, root)
    return None if relative.partition("/")[0] == ".." else relative


def _credentials_warning(paths: Sequence[str]) -> Finding:
    listing = ", ".join(sorted(paths)[:20]) + (f" and {len(paths) - 20} more" if len(paths) > 20 else "")
    message = f"these files look like credentials, and are left out of the snapshot: {listing}"
    hint = "list them in .gitignore, and give the job its credentials through the cluster"
    return Finding.warning("snapshot-credentials", "", message, hint)
