"""A created job: its state, the logs of its pods, and deleting it."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator

import distcore
from distcore_kubeflow.kinds import parse_job_id, pod_pattern
from distcore_kubeflow.kubectl import Kubectl
from distcore_kubeflow.pod_log import PodLog
from distcore_kubeflow.template import Resource

_POLL_SECONDS = 2.0
_MAX_FAILED_POLLS = 30
#: How long the log of a container that has ended may take to arrive.
_LOG_SECONDS = 15


class Watch:
    """The requests about one job, and what earlier ones have shown."""

    def __init__(self, job: distcore.JobReference) -> None:
        self._id = job.id
        self._uid = job.details.get("uid")
        self._kubectl = Kubectl(job.details)
        self._kind, self._name = parse_job_id(job.id)
        self._last_status = distcore.JobStatus(state="pending")
        #: For each node whose pod has been found, that pod's name.
        self._pod_names: dict[int, str] = {}

    def status(self) -> distcore.JobStatus:
        """An end that ``logs`` has seen is remembered, since the operator may delete a finished job at once."""
        return self._last_status if self._last_status.has_ended else self._ask_for_status()

    def _ask_for_status(self) -> distcore.JobStatus:
        answer = self._kubectl.run("get", self._id, "--ignore-not-found", "--output=json")
        job = json.loads(answer) if answer.strip() else None
        # A later job may have taken the name.
        if job is None or (self._uid and job["metadata"]["uid"] != self._uid):
            return distcore.JobStatus(state="unknown", reason=f"{self._id} was deleted before its end was seen")
        status = job.get("status", {})
        conditions = status.get("conditions") or []
        reached = {condition["type"]: condition for condition in conditions if condition["status"] == "True"}
        if "Failed" in reached:
            reason = reached["Failed"].get("message", "")
            return distcore.JobStatus(state="failed", exit_code=self._first_exit_code(), reason=reason)
        if reached.keys() & {"Succeeded", "Complete"}:
            return distcore.JobStatus(state="succeeded", exit_code=0)
        if "Suspended" in reached:
            return distcore.JobStatus(state="pending", reason="Suspended")
        # A TrainJob has no Running condition, and before Trainer v2.1 no counts either.
        if "Running" in reached or any(counts.get("ready") for counts in status.get("jobsStatus") or []):
            return distcore.JobStatus(state="running")
        state = self._container(self._pod_of(0) or {}).get("state", {})
        if "running" in state:
            return distcore.JobStatus(state="running")
        return distcore.JobStatus(state="pending", reason=state.get("waiting", {}).get("reason", ""))

    def logs(self, node: int, follow: bool) -> Iterator[str]:
        status = self._ask_for_status()
        if status.state == "unknown":
            raise distcore.SubmitError(f"{self._id} was deleted, so there is no log")
        self._last_status = status
        pod = self._started_pod(node)
        if status.has_ended and pod is None:
            raise distcore.SubmitError(f"the pods of {self._id} are gone or never started, so there is no log")
        if follow and not status.has_ended:
            yield from self._follow(node)
        elif pod is not None:
            yield from PodLog(self._kubectl, pod["metadata"]["name"], self._kind.container).rest()

    def delete(self) -> None:
        if self._ask_for_status().state == "unknown":
            raise distcore.SubmitError(f"{self._id} has been deleted already, so there is nothing to cancel")
        self._kubectl.run("delete", self._id, "--wait=false")

    def _follow(self, node: int) -> Iterator[str]:
        """Yield a pod's log until the job ends, and also that of each container that replaces it."""
        log = None
        instance = None
        try:
            while True:
                pod = self._poll(node)
                current = pod and (pod["metadata"]["uid"], self._container(pod).get("restartCount", 0))
                if pod and current != instance:
                    if log is not None:
                        yield from log.follow(_LOG_SECONDS, reconnect=False)
                        log.close()
                    log = PodLog(self._kubectl, pod["metadata"]["name"], self._kind.container)
                    instance = current
                if self._last_status.has_ended or self._last_status.state == "unknown":
                    break
                next_poll = time.monotonic() + _POLL_SECONDS
                if log is not None:
                    yield from log.follow(_POLL_SECONDS, reconnect=pod is not None)
                time.sleep(max(next_poll - time.monotonic(), 0))
            if log is not None:
                yield from log.follow(_LOG_SECONDS, reconnect=pod is not None)
            if log is not None and pod is not None:
                with contextlib.suppress(distcore.SubmitError):  # the operator may have removed the pod by now
                    yield from log.rest()
        finally:
            if log is not None:
                log.close()

    def _poll(self, node: int) -> Resource | None:
        """Update the status, and return the node's pod. A wait of days must survive an occasional failed request."""
        failures = 0
        while True:
            try:
                self._last_status = self._ask_for_status()
                return None if self._last_status.state == "unknown" else self._started_pod(node)
            except distcore.SubmitError as error:
                failures += 1
                if failures == _MAX_FAILED_POLLS or "Forbidden" in str(error):
                    raise distcore.SubmitError(f"lost track of {self._id}, which may still run: {error}") from None
                time.sleep(_POLL_SECONDS)

    def _pods(self, *flags: str) -> list[Resource]:
        selector = f"--selector={self._kind.job_label}={self._name}"
        return list(json.loads(self._kubectl.run("get", "pods", selector, *flags, "--output=json"))["items"])

    def _pod_of(self, node: int) -> Resource | None:
        """A node's pod. Of a TrainJob's failed and retried pods, it is the newest.

        The pods of a large job are megabytes, so they are listed only until this one is known, and when it has ended.
        """
        if node in self._pod_names:
            for pod in self._pods(f"--field-selector=metadata.name={self._pod_names[node]}"):
                if pod.get("status", {}).get("phase") != "Failed":
                    return pod
        own = [pod for pod in self._pods() if re.search(pod_pattern(self._kind, node), pod["metadata"]["name"])]
        if not own:
            return None
        newest = max(own, key=lambda pod: pod["metadata"].get("creationTimestamp", ""))
        self._pod_names[node] = newest["metadata"]["name"]
        return newest

    def _started_pod(self, node: int) -> Resource | None:
        pod = self._pod_of(node)
        return pod if pod and self._container(pod).get("state", {}).keys() & {"running", "terminated"} else None

    def _container(self, pod: Resource) -> Resource:
        statuses = pod.get("status", {}).get("containerStatuses") or []
        return next((status for status in statuses if status["name"] == self._kind.container), {})

    def _first_exit_code(self) -> int:
        """The code of the pod that failed first, or 1 if the pods are gone."""
        states = [self._container(pod).get("state", {}).get("terminated", {}) for pod in self._pods()]
        failures = [state for state in states if state.get("exitCode")]
        return int(min(failures, key=lambda state: state.get("finishedAt") or "~")["exitCode"]) if failures else 1
