"""Create, follow and stop a training job through boto3, so that the user's profiles and credentials apply."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import distcore

if TYPE_CHECKING:
    from botocore.client import BaseClient

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
INSTALL = "from distcore's checkout: pip install './plugins/distcore-sagemaker[boto3]'"
_POLL_SECONDS = 10.0
_MAX_FAILED_POLLS = 30
#: CloudWatch gets a container's last lines some seconds after the job has ended.
_MAX_POLLS_AFTER_END = 3
#: The lowest quota for GetLogEvents in any region is 10 a second, for the whole account.
_READS_PER_SECOND = 8
#: A page with fewer lines is taken for the last one, until the job has ended.
_LINES_OF_A_FULL_PAGE = 100
_STOPPED_CODE = 128 + 15  # SageMaker stops a job with TERM
_BEFORE_TRAINING = {"Starting", "Pending", "LaunchingMLInstances", "PreparingTrainingStack", "Downloading"}
_BEFORE_TRAINING |= {"DownloadingTrainingImage", "Interrupted", "Restarting"}
_connection_lock = threading.Lock()


class Client:
    """The requests to one account and region."""

    def __init__(self, details: Mapping[str, str]) -> None:
        """``details`` may have a ``region`` and a ``profile``. Otherwise those of this shell apply."""
        try:
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise distcore.SubmitError(f"reaching SageMaker needs boto3; {INSTALL}") from None
        self._errors = (BotoCoreError, ClientError)
        self._details = details
        self._sagemaker = self._connect("sagemaker")
        #: For each host's log, the arguments with which the next read starts.
        self._positions: dict[str, dict[str, str]] = {}
        self._next_read_at = 0.0

    @property
    def details(self) -> dict[str, str]:
        """What makes another shell reach the same account and region."""
        # If the environment has keys, boto3 has used those and not AWS_PROFILE.
        profile = None if "AWS_ACCESS_KEY_ID" in os.environ else os.environ.get("AWS_PROFILE")
        return {"region": self._sagemaker.meta.region_name, **({"profile": profile} if profile else {})}

    def upload(self, content: bytes, uri: str, kms_key: str | None) -> None:
        """Put an object in S3, unless it is there already. Its name must be a digest of its content."""
        s3 = self._connect("s3")
        (bucket, _, key) = uri.removeprefix("s3://").partition("/")
        try:
            s3.head_object(Bucket=bucket, Key=key)
        except self._errors:
            encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
            try:
                s3.put_object(Bucket=bucket, Key=key, Body=content, **encryption)
            except self._errors as error:
                hint = "you need to be able to write under sagemaker.output_path"
                raise distcore.SubmitError(f"cannot upload the snapshot to {uri}: {error}; {hint}") from None

    def create(self, request: Mapping[str, object]) -> None:
        try:
            self._sagemaker.create_training_job(**request)
        except self._errors as error:
            hint = "; SageMaker never reuses a name, so pass another --name" if _code(error) == "ResourceInUse" else ""
            raise distcore.SubmitError(f"SageMaker did not accept the job: {error}{hint}") from None

    def stop(self, name: str) -> None:
        try:
            self._sagemaker.stop_training_job(TrainingJobName=name)
        except self._errors as error:
            raise distcore.SubmitError(f"SageMaker did not stop the job {name}: {error}") from None

    def status(self, name: str, attempts: int = 1) -> distcore.JobStatus:
        while True:
            try:
                return _status_of(self._sagemaker.describe_training_job(TrainingJobName=name))
            except self._errors as error:
                if re.search("Validation|NotFound", _code(error)):
                    return distcore.JobStatus(state="unknown", reason=f"SageMaker does not know {name}: {error}")
                attempts -= 1
                if not attempts or re.search("AccessDenied|Token", _code(error)):
                    raise distcore.SubmitError(f"lost track of the job {name}, which may still run: {error}") from None
                time.sleep(_POLL_SECONDS)

    def logs(self, name: str, *, to_the_end: bool = True) -> Iterator[str]:
        """What each host has written since the last call. Making sure of the end takes one more request a host."""
        logs = self._connect("logs")
        try:
            listing = logs.get_paginator("describe_log_streams")
            pages = listing.paginate(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{name}/")
            streams = [stream["logStreamName"] for page in pages for stream in page["logStreams"]]
            for stream in streams:
                yield from self._new_lines(stream, to_the_end, is_paced=len(streams) > _READS_PER_SECOND)
        except self._errors as error:
            if "ResourceNotFound" not in _code(error):  # the group does not exist until a first job has written to it
                raise distcore.SubmitError(f"cannot read the logs of {name}: {error}") from None

    def follow(self, name: str) -> Iterator[str]:
        """Yield the logs until the job ends. A wait of days must survive an occasional failed request."""
        may_read_logs = True
        has_waited = False
        while self.status(name, _MAX_FAILED_POLLS).state in ("pending", "running"):
            try:
                if may_read_logs:
                    yield from self.logs(name, to_the_end=False)
            except distcore.SubmitError as error:
                if "AccessDenied" in str(error):  # otherwise the next poll catches up
                    print(f"distcore: warning: {error}", file=sys.stderr)
                    may_read_logs = False
            time.sleep(_POLL_SECONDS)
            has_waited = True
        try:
            if may_read_logs:
                yield from self.logs(name)
            if may_read_logs and has_waited:
                yield from self._late_lines(name)
        except distcore.SubmitError as error:
            print(f"distcore: warning: {error}", file=sys.stderr)

    def _late_lines(self, name: str) -> Iterator[str]:
        """Go on reading the logs of a job that has just ended, until a poll brings nothing."""
        for _ in range(_MAX_POLLS_AFTER_END):
            time.sleep(_POLL_SECONDS)
            has_new_lines = False
            for line in self.logs(name):
                has_new_lines = True
                yield line
            if not has_new_lines:
                return

    def _new_lines(self, stream: str, to_the_end: bool, is_paced: bool) -> Iterator[str]:
        host = stream.partition("/")[2].rpartition("-")[0]  # a stream's name is JOB/algo-1-TIME
        logs = self._connect("logs")
        while True:
            if is_paced:
                time.sleep(max(self._next_read_at - time.monotonic(), 0))
                self._next_read_at = time.monotonic() + 1 / _READS_PER_SECOND
            start = self._positions.get(stream, {})
            page = logs.get_log_events(logGroupName=LOG_GROUP, logStreamName=stream, startFromHead=True, **start)
            yield from (f"[{host}] {event['message']}\n" for event in page["events"])
            self._positions[stream] = {"nextToken": page["nextForwardToken"]}
            if self._positions[stream] == start or (not to_the_end and len(page["events"]) < _LINES_OF_A_FULL_PAGE):
                return

    def _connect(self, service: str) -> BaseClient:
        variables = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
        try:
            with _connection_lock:  # a client may be shared between threads, but not created by two at once
                return _boto3_client(service, self._details.get("region"), self._details.get("profile"), variables)
        except ImportError:
            raise distcore.SubmitError(f"reaching SageMaker needs boto3; {INSTALL}") from None
        except self._errors as error:
            raise distcore.SubmitError(f"cannot use AWS: {error} Set sagemaker.region or AWS_PROFILE") from None


@functools.lru_cache(maxsize=16)
def _boto3_client(
    service: str, region: str | None, profile: str | None, variables: frozenset[tuple[str, str]]
) -> BaseClient:
    """Creating a client takes longer than using it, so a sweep keeps one while the AWS ``variables`` are the same."""
    import boto3
    from botocore.config import Config

    # A sweep can exceed the rate at which SageMaker accepts new jobs.
    config = Config(retries={"mode": "standard", "max_attempts": 6}, connect_timeout=5)
    return boto3.Session(region_name=region, profile_name=profile).client(service, config=config)


def _status_of(job: Mapping[str, Any]) -> distcore.JobStatus:
    state = job["TrainingJobStatus"]
    stage = job.get("SecondaryStatus", "")
    if state == "Completed":
        return distcore.JobStatus(state="succeeded", exit_code=0)
    if state in ("InProgress", "Stopping"):
        is_pending = state == "InProgress" and stage in _BEFORE_TRAINING
        return distcore.JobStatus(state="pending" if is_pending else "running", reason=stage)
    reason = job.get("FailureReason") or stage
    code = _exit_code(job, reason)
    is_cancelled = state == "Stopped" and not stage.startswith("Max")  # such as MaxRuntimeExceeded
    return distcore.JobStatus(state="cancelled" if is_cancelled else "failed", exit_code=code, reason=reason)


def _exit_code(job: Mapping[str, Any], reason: str) -> int | None:
    """The API has no field for the container's exit code."""
    codes = [code for code in map(int, re.findall(r"exit code: ([0-9]{1,3})\b", reason)) if 0 < code < 256]
    if codes:
        return codes[-1]
    stages = [transition["Status"] for transition in job.get("SecondaryStatusTransitions", [])]
    if stages and "Training" not in stages:
        return None
    return _STOPPED_CODE if job["TrainingJobStatus"] == "Stopped" else 1


def _code(error: Exception) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))
