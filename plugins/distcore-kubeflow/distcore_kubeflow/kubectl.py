"""Run kubectl, so that the user's contexts and credentials apply."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import distcore

CALL_SECONDS = 120
_HINTS = {
    "AlreadyExists": "delete that job, or pass another --name",
    "no matches for kind": "install Kubeflow's operator for it, or set kubeflow.kind to one that the cluster has",
    "unknown field": "correct that field in the kubeflow section; the cluster's operator may also be too old for it",
}


@dataclass(frozen=True)
class Kubectl:
    """kubectl, aimed at one cluster and namespace."""

    #: The ``namespace``, ``context`` and ``KUBECONFIG`` to use. Any that is missing is left to this shell.
    details: Mapping[str, str] = field(default_factory=dict)

    def command(self, *arguments: str) -> list[str]:
        scope = [f"--{name}={self.details[name]}" for name in ("context", "namespace") if name in self.details]
        return ["kubectl", *arguments, *scope]

    @property
    def environ(self) -> dict[str, str]:
        return {**os.environ, **{name: value for name, value in self.details.items() if name == "KUBECONFIG"}}

    def run(self, *arguments: str, stdin: str = "") -> str:
        try:
            done = subprocess.run(
                self.command(*arguments),
                input=stdin,
                env=self.environ,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=CALL_SECONDS,
            )
        except OSError as error:
            raise distcore.SubmitError(f"cannot run kubectl: {error.strerror}; install it, or use --dry-run") from None
        except subprocess.TimeoutExpired:
            message = f"kubectl {arguments[0]} gave no answer in {CALL_SECONDS} s; see whether the cluster has the job"
            raise distcore.SubmitError(message) from None
        if done.returncode:
            hints = [hint for sign, hint in _HINTS.items() if sign in done.stderr]
            raise distcore.SubmitError("; ".join([f"kubectl {arguments[0]} failed: {done.stderr.strip()}", *hints]))
        if arguments[0] == "create":
            sys.stderr.write(done.stderr)  # an admission webhook's warnings
        return done.stdout


def current_cluster() -> dict[str, str]:
    """The settings that make kubectl reach this shell's cluster from any other shell."""
    variable = os.environ.get("KUBECONFIG", "")
    paths = [os.path.abspath(path) for path in variable.split(os.pathsep) if path]
    files = filter(os.path.exists, paths or [os.path.expanduser("~/.kube/config")])
    context = _current_context(tuple((path, os.stat(path).st_mtime_ns) for path in files))
    return {name: value for name, value in (("KUBECONFIG", os.pathsep.join(paths)), ("context", context)) if value}


@functools.cache
def _current_context(files: tuple[tuple[str, int], ...]) -> str:
    """Cached for as long as the files are unchanged, so that a sweep does not start kubectl twice for each job."""
    if files:
        with contextlib.suppress(distcore.SubmitError):  # inside a pod, kubectl needs no context
            return Kubectl().run("config", "current-context").strip()
    return ""
