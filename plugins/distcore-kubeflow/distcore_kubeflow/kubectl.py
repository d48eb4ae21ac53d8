"""Create and follow a job through kubectl, so that the user's contexts and credentials apply."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
from typing import Any

import distcore
from distcore_kubeflow.kinds import Kind

_CALL_SECONDS = 120
_POLL_SECONDS = 2.0
_FAILED_POLLS = 30
_LOG_SECONDS = 15
_HINTS = {
    "AlreadyExists": "delete that job, or pass another --name",
    "no matches for kind": "install Kubeflow's operator for it, or set kubeflow.kind to one that the cluster has",
    "unknown field": "correct that field in the kubeflow section; the cluster's operator may also be too old for it",
}


def kubectl(*arguments: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(
            ["kubectl", *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_CALL_SECONDS,
        )
    except OSError as error:
        raise distcore.SubmitError(f"cannot run kubectl: {error.strerror}; install it, or use --dry-run") from None
    except subprocess.TimeoutExpired:
        message = f"kubectl {arguments[0]} gave no answer in {_CALL_SECONDS} s; see whether the cluster has the job"
        raise distcore.SubmitError(message) from None
    if done.returncode:
        hints = [hint for sign, hint in _HINTS.items() if sign in done.stderr]
        raise distcore.SubmitError("; ".join([f"kubectl {arguments[0]} failed: {done.stderr.strip()}", *hints]))
    if arguments[0] == "create":
        sys.stderr.write(done.stderr)  # an admission webhook's warnings
    return done.stdout


class Watch:
    """Follows one job: its conditions, and the log of its first pod."""

    def __init__(self, kind: Kind, name: str, scope: list[str]) -> None:
        self._kind, self._name, self._scope = kind, name, scope
        self._log: subprocess.Popen[bytes] | None = None
        self._followed: tuple[str, int] | None = None

    def until_done(self) -> int:
        try:
            while True:
                job, pods = self._poll()
                self._follow(pods)
                conditions = job.get("status", {}).get("conditions") or []
                reached = {each["type"]: each for each in conditions if each["status"] == "True"}
                if reached.keys() & {"Succeeded", "Complete", "Failed"}:
                    break
                time.sleep(_POLL_SECONDS)
            self._end_log(_LOG_SECONDS)
        finally:
            self._end_log(0)
        if "Failed" not in reached:
            return 0
        print(f"distcore: {self._name} failed: {reached['Failed'].get('message', 'no reason given')}", file=sys.stderr)
        states = [status.get("state", {}).get("terminated", {}) for status in map(self._container, pods)]
        failures = [state for state in states if state.get("exitCode")]
        return int(min(failures, key=lambda state: state.get("finishedAt") or "~")["exitCode"]) if failures else 1

    def _poll(self) -> tuple[Any, list[Any]]:
        """The job and its pods. A wait of days must outlast the odd failed request."""
        failures, resource = 0, f"{self._kind.name.lower()}/{self._name}"
        while True:
            try:
                job = kubectl("get", resource, "--ignore-not-found", "--output=json", *self._scope)
                selector = f"--selector={self._kind.job_label}={self._name}"
                pods = kubectl("get", "pods", selector, "--output=json", *self._scope)
                break
            except distcore.SubmitError as error:
                if (failures := failures + 1) == _FAILED_POLLS or "Forbidden" in str(error):
                    raise distcore.SubmitError(f"lost track of {resource}, which may still run: {error}") from None
                time.sleep(_POLL_SECONDS)
        if not job.strip():
            raise distcore.SubmitError(f"{resource} was deleted before its end was seen")
        return json.loads(job), json.loads(pods)["items"]

    def _container(self, pod: Any) -> Any:
        statuses = pod.get("status", {}).get("containerStatuses") or []
        return next((status for status in statuses if status["name"] == self._kind.container), {})

    def _follow(self, pods: list[Any]) -> None:
        """Print the first pod's log, and again that of each container that replaces its own."""
        # "master-0" sorts before "worker-0", and "node-0-0-" before "node-0-1-".
        pod = min(pods, key=lambda pod: pod["metadata"]["name"], default=None)
        status = self._container(pod) if pod else {}
        if not pod or not status.get("state", {}).keys() & {"running", "terminated"}:
            return
        if (instance := (pod["metadata"]["uid"], status.get("restartCount", 0))) != self._followed:
            self._end_log(_LOG_SECONDS)
            command = ["kubectl", "logs", "--follow", pod["metadata"]["name"], f"--container={self._kind.container}"]
            self._followed, self._log = instance, subprocess.Popen([*command, *self._scope], stdin=subprocess.DEVNULL)

    def _end_log(self, patience: float) -> None:
        if self._log is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._log.wait(patience)
            self._log.kill()
            self._log.wait()
            self._log = None
