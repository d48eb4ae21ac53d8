"""What the suites share."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from distcore.interfaces.plugins import Kind
from distcore.interfaces.registry import get_registry


def installed(kind: Kind, name: str) -> Any:
    """The class that an installed plugin provides under ``name``. The test fails if there is none."""
    cls = get_registry().find(kind, name)
    assert cls is not None, f"no entry point in the group 'distcore' gives {name!r} from distcore_{kind}()"
    return cls


def run_python(*arguments: str, env: Mapping[str, str] = {}) -> subprocess.CompletedProcess[str]:
    """Run a fresh interpreter that belongs to no job."""
    environ = {**os.environ, "DISTCORE_ENVIRONMENT": "local", **env}
    return subprocess.run([sys.executable, *arguments], env=environ, capture_output=True, text=True, timeout=300)


def python(*arguments: str, env: Mapping[str, str] = {}) -> str:
    """Like ``run_python``, for a command that must succeed. Returns its stdout."""
    done = run_python(*arguments, env=env)
    assert done.returncode == 0, f"exit code {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@contextmanager
def touching_nothing() -> Iterator[None]:
    """Fail if the block opens a socket, looks up a name, starts a process or changes ``os.environ``."""
    before = dict(os.environ)
    targets = ("socket.socket", "socket.getaddrinfo", "socket.gethostbyname", "subprocess.Popen", "os.system")
    with mock.patch.dict(os.environ), ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch(name, side_effect=AssertionError(f"it called {name}")))
            for name in targets
        }
        yield
        assert not [name for name, spy in spies.items() if spy.called], "it opened a socket or started a process"
        changed = {name for name, _ in before.items() ^ os.environ.items()}
        assert not changed, f"it changed {changed} in os.environ"
