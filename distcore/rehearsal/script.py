"""Run a user's script in this process, and trace what goes wrong to the user's own line."""

from __future__ import annotations

import errno
import functools
import os
import re
import runpy
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from distcore.errors import ConfigError, DistcoreError
from distcore.findings import Finding, errors_in

_LONGEST_MESSAGE = 2000


class Script:
    """A script with its arguments, as ``python SCRIPT ARG...`` would run it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._name = command[0]
        self._path = os.path.abspath(self._name)
        self._cwd = os.getcwd()
        self._has_started_a_program = False

    def run(self) -> None:
        """Run it as ``__main__``. An exit with code 0 is its ordinary end."""
        sys.argv = list(self._command)
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        os.system = self._noting_start(os.system)
        subprocess.Popen.__init__ = self._noting_start(subprocess.Popen.__init__)  # type: ignore[method-assign]
        try:
            runpy.run_path(self._path, run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise

    def imports(self, package: str) -> bool:
        """Whether the script's own file has a line that imports the package."""
        return bool(re.search(rf"^\s*(import|from)\b.*\b{package}\b".encode(), Path(self._path).read_bytes(), re.M))

    def current_line(self) -> tuple[str, int] | None:
        """The innermost line of the user's own code that is running now."""
        frames = self._own(traceback.extract_stack())
        return self._place(frames[-1]) if frames else None

    def findings(self, error: BaseException, hint: str) -> list[Finding]:
        """An error as findings, at the innermost line of the user's own code. ``hint`` is for one that has none."""
        if isinstance(error, ConfigError):
            findings = errors_in(error.findings) or error.findings
        else:
            message = str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
            findings = [Finding.error("script-failed", "", message[:_LONGEST_MESSAGE], hint)]
            if _is_refused_file(error) or (self._has_started_a_program and isinstance(error, OSError)):
                hint = (
                    "the job itself may be fine: only the files of Python and of known libraries are diverted, and "
                    "other programs and native code can neither write your files nor read the diverted ones"
                )
                findings = [replace(findings[0], code="needs-real-files", hint=hint)]
        frames = self._own(traceback.extract_tb(error.__traceback__))
        if not frames:
            return findings
        file, line = self._place(frames[-1])
        callers = [frame for frame in frames if frame.filename == self._path]
        note = f" (called from {self._name}:{callers[-1].lineno})" if callers and callers[-1] is not frames[-1] else ""
        return [
            finding if finding.file else replace(finding, file=file, line=line, message=finding.message + note)
            for finding in findings
        ]

    def is_own_mistake(self, error: BaseException, frameworks: Sequence[str]) -> bool:
        """Whether the user's code itself misused Python, distcore or a framework.

        Another library may have tripped over the stand-ins, and the script's own check may be of a made-up value.
        """
        frames = traceback.extract_tb(error.__traceback__)
        trusted = [*frameworks, *(name for name in sys.modules if name.startswith("distcore") and "." not in name)]
        frames_left = [frame for frame in frames if not (_is_in(frame, trusted) or _is_standard(frame))]
        if isinstance(error, ImportError | SyntaxError | DistcoreError):
            return True
        if isinstance(error, SystemExit | ArithmeticError) or not self._own(frames_left[-1:]):
            return False
        return not (frames_left[-1].line or "").startswith(("assert", "raise"))

    def _noting_start(self, start: Callable[..., Any]) -> Any:
        """A program of the script's, such as ``mkdir``, cannot write, and the script may then miss a file."""

        @functools.wraps(start)
        def note_and_start(*arguments: Any, **keywords: Any) -> Any:
            callers = [frame for frame in traceback.extract_stack()[:-1] if not _is_standard(frame)]
            self._has_started_a_program |= bool(self._own(callers[-1:]))
            return start(*arguments, **keywords)

        return note_and_start

    def _own(self, frames: Sequence[FrameSummary]) -> list[FrameSummary]:
        ours = [name for name in sys.modules if name.partition("_")[0] == "distcore" and "." not in name]
        return [
            frame
            for frame in frames
            if frame.filename == self._path or not (_is_installed(frame) or _is_standard(frame) or _is_in(frame, ours))
        ]

    def _place(self, frame: FrameSummary) -> tuple[str, int]:
        file = self._name if frame.filename == self._path else os.path.relpath(frame.filename, self._cwd)
        return file, frame.lineno or 0


def _is_installed(frame: FrameSummary) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(frame.filename).parts)


def _is_standard(frame: FrameSummary) -> bool:
    return frame.filename.startswith(("<", sysconfig.get_path("stdlib"))) and not _is_installed(frame)


def _is_in(frame: FrameSummary, packages: Sequence[str]) -> bool:
    folders = [folder for name in packages for folder in getattr(sys.modules.get(name), "__path__", ())]
    return any(frame.filename.startswith(folder + os.sep) for folder in folders)


def _is_refused_file(error: BaseException) -> bool:
    """Native code reports a refused write, or a file that it cannot see, as text in an error of its own."""
    if isinstance(error, subprocess.CalledProcessError) or os.strerror(errno.EACCES) in str(error):
        return True
    is_from_python = isinstance(error, FileNotFoundError) and error.filename is not None
    return os.strerror(errno.ENOENT) in str(error) and not is_from_python
