"""Divert a script's writes and deletions to a scratch folder, from which it reads them back."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

from distcore.findings import Finding
from distcore.interfaces.registry import get_registry
from distcore.interfaces.rehearsal import Framework
from distcore.rehearsal.files import hub, landlock, libraries, s3
from distcore.rehearsal.files.calls import Calls
from distcore.rehearsal.files.keys import ChangedKeys
from distcore.rehearsal.files.overlay import Overlay
from distcore.rehearsal.patching import after_import, replace_everywhere

#: Python imports a module of this name as it starts, which is how the script's own Python processes are diverted too.
_SITE_CUSTOMIZE = """\
import importlib, importlib.util, sys

sys.path.remove({startup!r})
if importlib.util.find_spec("distcore"):
    importlib.import_module("distcore.rehearsal.files").divert({folder!r}, {shared!r})
own = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this one hides
except ImportError:
    sys.modules[__name__] = own
"""


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder for ``protect``. Its name is short, since the path of a socket inside it may have about 100 bytes."""
    return tempfile.TemporaryDirectory(
        prefix="dc", dir=os.path.realpath(tempfile.gettempdir()), ignore_cleanup_errors=True
    )


def frameworks() -> list[Framework]:
    """The frameworks of all installed backends, since the script may be the one to name its backend."""
    found = [backend.framework() for backend in get_registry().classes("strategies")]
    return list({type(framework): framework for framework in found if framework}.values())


def protect(scratch: str, name: str) -> Overlay:
    """From now on, this process and those that it starts change files only in ``scratch``, and in caches.

    Processes that pass the same ``name`` see each other's changes. Call it before any thread has been started.
    """
    folder = Path(scratch, name)
    shared = [scratch, *_caches(scratch)]
    startup = folder / f"startup-{os.getpid()}"
    startup.mkdir(parents=True)
    code = _SITE_CUSTOMIZE.format(startup=str(startup), folder=str(folder), shared=shared)
    (startup / "sitecustomize.py").write_text(code, encoding="utf-8")
    (folder / "t").mkdir(exist_ok=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder / "t")
    os.environ["WANDB_MODE"] = "disabled"  # its runs are written by a program of its own, and uploaded
    sys.dont_write_bytecode = True
    if landlock.is_available():
        landlock.allow_writes_only_in([*shared, "/dev", "/proc"])
    return divert(str(folder), shared)


def divert(folder: str, shared: Sequence[str]) -> Overlay:
    """Send this process's use of files through the overlay in ``folder``."""
    calls = Calls(Overlay(folder, shared))
    replacements = calls.replacements()
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        abilities.update([new for old, new in replacements.items() if old in abilities])
    replace_everywhere(replacements, but_not_in=__name__)
    libraries.divert(calls, [function for framework in frameworks() for function in framework.file_functions])
    after_import("fsspec", partial(_divert_buckets, Path(folder, "buckets")))
    after_import("botocore.client", partial(s3.divert, ChangedKeys(Path(folder, "buckets", "s3"))))
    after_import("aiobotocore.client", s3.refuse_asynchronous_writes)
    after_import("huggingface_hub.hf_api", hub.refuse_uploads)
    return calls.overlay


def _divert_buckets(folder: Path, fsspec: ModuleType) -> None:
    from distcore.rehearsal.files import buckets

    buckets.divert(folder)


def gaps() -> list[Finding]:
    """A warning, where this system cannot stop the writes that are not diverted."""
    if landlock.is_available():
        return []
    message = "Python's writes are diverted, but on this system a program that the script starts can still change files"
    hint = "if it starts one, use Linux 5.19 or newer with Landlock, or a copy of the folder"
    return [Finding.warning("unguarded-programs", "", message, hint)]


def _caches(scratch: str) -> list[str]:
    """The folders of downloads and compiled kernels, which are worth keeping and hold no one's work.

    One that does not exist yet is moved to ``scratch``, where native code can write too.
    """
    hub = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    defaults = {f"HF_{name.upper()}_CACHE": f"{hub}/{name}" for name in ("hub", "xet", "datasets", "modules")}
    for framework in frameworks():
        defaults |= framework.caches()
    kept = []
    for variable, default in defaults.items():
        path = Path(os.environ.get(variable) or default).expanduser().resolve()
        if not path.exists():
            os.environ[variable] = os.path.join(scratch, variable)
        elif not Path.cwd().is_relative_to(path):
            kept.append(str(path))
    return kept
