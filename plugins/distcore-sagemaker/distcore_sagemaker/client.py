"""Create and follow a training job through boto3, so that the user's profiles and credentials apply."""

from __future__ import annotations

import re
import sys
import time
from typing import Any

import distcore

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
INSTALL = "from distcore's checkout: pip install './plugins/distcore-sagemaker[boto3]'"
_POLL_SECONDS = 10.0
_FAILED_POLLS = 30
_STOPPED = 128 + 15  # SageMaker stops a job with TERM


class Client:
    def __init__(self, region: str | None) -> None:
        try:
            import boto3
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise distcore.SubmitError(f"sending a job to SageMaker needs boto3; {INSTALL}") from None
        self._errors = (BotoCoreError, ClientError)
        #: For each host's log, where the next read starts.
        self._positions: dict[str, dict[str, str]] = {}
        try:
            session = boto3.Session(region_name=region)
            self._sagemaker, self._logs = session.client("sagemaker"), session.client("logs")
        except self._errors as error:
            raise distcore.SubmitError(f"cannot use AWS: {error} Set sagemaker.region or AWS_PROFILE") from None

    def create(self, request: dict[str, Any]) -> None:
        try:
            self._sagemaker.create_training_job(**request)
        except self._errors as error:
            hint = "; SageMaker never reuses a name, so pass another --name" if _code(error) == "ResourceInUse" else ""
            raise distcore.SubmitError(f"SageMaker did not take the job: {error}{hint}") from None

    def wait(self, name: str) -> int:
        while True:
            job = self._describe(name)
            self._print_logs(name)
            if (status := job["TrainingJobStatus"]) not in ("InProgress", "Stopping"):
                break
            time.sleep(_POLL_SECONDS)
        if status == "Completed":
            return 0
        reason = job.get("FailureReason") or job.get("SecondaryStatus", "no reason given")
        print(f"distcore: {name} {status.lower()}: {reason}", file=sys.stderr)
        # The API has no field for the container's exit code.
        codes = [code for code in map(int, re.findall(r"exit code: ([0-9]{1,3})\b", reason)) if 0 < code < 256]
        return codes[-1] if codes else _STOPPED if status == "Stopped" else 1

    def _describe(self, name: str) -> Any:
        """A wait of days must outlast the odd failed request."""
        failures = 0
        while True:
            try:
                return self._sagemaker.describe_training_job(TrainingJobName=name)
            except self._errors as error:
                is_final = re.search("Validation|NotFound|AccessDenied|Token", _code(error))
                if (failures := failures + 1) == _FAILED_POLLS or is_final:
                    raise distcore.SubmitError(f"lost track of the job {name}, which may still run: {error}") from None
                time.sleep(_POLL_SECONDS)

    def _print_logs(self, name: str) -> None:
        """Print what each host has written since the last call. The job's fate does not depend on its logs."""
        if self._logs is None:
            return
        try:
            listing = self._logs.get_paginator("describe_log_streams")
            for page in listing.paginate(logGroupName=LOG_GROUP, logStreamNamePrefix=f"{name}/"):
                for stream in page["logStreams"]:
                    self._print_stream(stream["logStreamName"])
        except self._errors as error:
            if "AccessDenied" in _code(error):  # anything else may pass, as before the first line is written
                print(f"distcore: warning: waiting without the job's logs: {error}", file=sys.stderr)
                self._logs = None

    def _print_stream(self, stream: str) -> None:
        host = stream.partition("/")[2].rpartition("-")[0]  # JOB/algo-1-TIME
        while True:
            start = self._positions.get(stream, {})
            page = self._logs.get_log_events(logGroupName=LOG_GROUP, logStreamName=stream, startFromHead=True, **start)
            for event in page["events"]:
                print(f"[{host}] {event['message']}", flush=True)
            self._positions[stream] = {"nextToken": page["nextForwardToken"]}
            if self._positions[stream] == start:
                return


def _code(error: Exception) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))
