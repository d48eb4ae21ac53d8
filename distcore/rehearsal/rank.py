"""One rehearsed rank, as a program: ``python -m distcore.rehearsal.rank FILE BACKEND SCRIPT [ARG...]``.

FILE holds the pickled Rehearsal of the previous stage, or None. This rank's Rehearsal, or its findings, are written to
FILE.result.
"""

from __future__ import annotations

import gc
import os
import pickle
import runpy
import sys
import sysconfig
import traceback
from dataclasses import replace
from pathlib import Path

from distcore.cluster.environment import ClusterEnvironment
from distcore.errors import ConfigError, DistcoreError
from distcore.findings import Finding, errors_in
from distcore.interfaces.registry import get_registry
from distcore.interfaces.rehearsal import Rehearsal
from distcore.interfaces.strategy import Strategy
from distcore.plan.resolved import Plan


def rehearse(backend: type[Strategy], script: str, previous: Rehearsal | None) -> Rehearsal | list[Finding]:
    def run_script() -> None:
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise

    _refuse_other_backends(backend)
    try:
        return backend.rehearse(run_script, previous)
    except (Exception, SystemExit) as error:
        return _findings_of(error, script)


def _refuse_other_backends(backend: type[Strategy]) -> None:
    """The script may name a backend itself, which would then train for real."""
    initialise = Strategy.__init__

    def checked(strategy: Strategy, plan: Plan, environment: ClusterEnvironment) -> None:
        if not isinstance(strategy, backend):
            message = f"the script uses the backend {strategy.name}, which cannot be rehearsed"
            raise ConfigError(Finding.error("no-rehearsal", "backend", message, f"use the backend {backend.name}"))
        initialise(strategy, plan, environment)

    Strategy.__init__ = checked  # type: ignore[method-assign, assignment]


def _findings_of(error: BaseException, script: str) -> list[Finding]:
    """Turn an error into findings that point to the innermost line of the user's own code."""
    if isinstance(error, ConfigError):
        findings = errors_in(error.findings) or error.findings
    else:
        message = str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
        findings = [Finding.error("script-failed", "", message[:2000], "the job would fail here too; correct it")]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename, script)]
    if not frames:
        return findings
    file = script if frames[-1].filename == script else os.path.relpath(frames[-1].filename)
    callers = [frame for frame in frames if frame.filename == script]
    note = f" (called from {script}:{callers[-1].lineno})" if callers and callers[-1] is not frames[-1] else ""
    return [
        each if each.file else replace(each, file=file, line=frames[-1].lineno, message=each.message + note)
        for each in findings
    ]


def _is_users(file: str, script: str) -> bool:
    parts = Path(file).parts
    is_installed = "site-packages" in parts or "dist-packages" in parts or file.startswith(sysconfig.get_path("stdlib"))
    packages = [name for name in sys.modules if name.partition("_")[0] == "distcore" and "." not in name]
    is_ours = any(
        file.startswith(folder + os.sep) for name in packages for folder in vars(sys.modules[name]).get("__path__", ())
    )
    return file == script or not (is_installed or is_ours or file.startswith("<"))


def main(file: str, backend_name: str, script: str, *arguments: str) -> None:
    gc.set_threshold(100_000)  # imports and fake tensors make millions of objects, and few of them are garbage
    backend = get_registry().find("strategies", backend_name)
    assert backend is not None
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    result = rehearse(backend, script, pickle.loads(Path(file).read_bytes()))
    Path(file).with_suffix(".result").write_bytes(pickle.dumps(result))
    os._exit(0)  # the script's threads and exit handlers belong to a job that has not run


if __name__ == "__main__":
    main(*sys.argv[1:])
