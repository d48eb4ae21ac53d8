"""Start the backend's ``ScriptWatcher`` once a rank's script has imported the framework.

Python imports this module as it starts. It leaves ``sys.path`` and the variables as they would be without it, and
imports neither distcore nor the framework, since a script may set variables before its own imports.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

#: ``FRAMEWORKS MODULE:CLASS``, with commas between the frameworks.
WATCHER = "DISTCORE_WATCHER"
FOLDER = os.path.dirname(__file__)


class _ImportHook:
    """A finder that leaves the finding to the others, and starts the watcher when a framework's import has ended."""

    def __init__(self, frameworks: Sequence[str], watcher: str) -> None:
        self._frameworks = frameworks
        self._watcher = watcher
        self._is_finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._frameworks or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader
        exec_module = loader.exec_module

        def exec_and_watch(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            exec_module(module)
            if self._frameworks:
                self._frameworks = ()  # taking this finder off sys.meta_path could make another thread skip one
                _start(self._watcher)

        vars(loader)["exec_module"] = exec_and_watch
        return spec


def _start(watcher: str) -> None:
    module, _, name = watcher.partition(":")
    try:
        getattr(importlib.import_module(module), name)().start()
    except Exception as error:  # as when a shell script runs an interpreter that has no distcore
        print(f"distcore: warning: this script cannot be watched: {type(error).__name__}: {error}", file=sys.stderr)


def watch_when_imported() -> None:
    """Act on this process's ``DISTCORE_WATCHER``, which its own children then do not inherit."""
    if WATCHER not in os.environ:
        return
    names, _, watcher = os.environ.pop(WATCHER).partition(" ")
    frameworks = names.split(",")
    if any(name in sys.modules for name in frameworks):
        _start(watcher)
    else:
        sys.meta_path.insert(0, _ImportHook(frameworks, watcher))


def _step_aside() -> None:
    """Take this folder off the path, and import the ``sitecustomize`` that this one has hidden, if there is one."""
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    others = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != FOLDER]
    if others:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    this_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    watch_when_imported()
    _step_aside()
