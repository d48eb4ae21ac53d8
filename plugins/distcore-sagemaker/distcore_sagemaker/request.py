"""Write a checked job as a CreateTrainingJob request."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import distcore
from distcore_sagemaker.distribution import (
    PROCESSES_PER_HOST,
    distribution_hyperparameters,
    enabled_strategies,
    read_distribution,
)
from distcore_sagemaker.options import SageMakerOptions
from distcore_sagemaker.payload import SNAPSHOT_ARCHIVE, SNAPSHOT_CHANNEL, Payload

Finding = distcore.Finding

# Linux allows a variable 128 KiB. The toolkit puts all hyperparameters into one, and quoting can double their size.
_LARGEST_PAYLOAD = 60_000
#: SageMaker sends KILL 120 s after TERM. The launcher keeps the last few seconds to end the ranks and report.
_SECONDS_AFTER_TERM = 120
_DEFAULT_GRACE = 110
#: The config key behind each field of the request, so that a finding can name it.
ORIGINS = {
    "AlgorithmSpecification.TrainingImage": "sagemaker.image",
    "AlgorithmSpecification.ContainerEntrypoint": "sagemaker.python",
    "RoleArn": "sagemaker.role",
    "OutputDataConfig.S3OutputPath": "sagemaker.output_path",
    "ResourceConfig.InstanceType": "sagemaker.instance_type",
    "ResourceConfig.InstanceCount": "resources.nodes",
    "ResourceConfig.InstanceGroups": "sagemaker.instance_groups",
    "ResourceConfig.VolumeSizeInGB": "sagemaker.volume_size_gb",
    "StoppingCondition.MaxRuntimeInSeconds": "sagemaker.max_runtime_seconds",
    "InputDataConfig": "sagemaker.inputs",
}


def build(job: distcore.Job, options: SageMakerOptions) -> dict[str, object]:
    """Raises ConfigError for the problems that only a submission has, such as a missing role."""
    distribution = read_distribution(options.distribution or {})[0]
    # `distcore run` is what torch_distributed asks for. Any other strategy is a launcher that only the toolkit has.
    uses_toolkit = enabled_strategies(distribution) not in ([], ["torch_distributed"])
    grace = [f"--grace={_DEFAULT_GRACE}"] if job.grace is None and not uses_toolkit else []
    payload = Payload(
        arguments=[*job.arguments[:3], *grace, *job.arguments[3:]],
        config=job.config,
        uses_toolkit=uses_toolkit,
        snapshot_folder=snapshot_folder(job.snapshot) if job.snapshot else None,
    )
    findings = list(_check(job, options, payload))

    settings = distribution_hyperparameters(distribution, instance_type=options.instance_type)
    if uses_toolkit and job.procs_per_node:
        settings.setdefault(PROCESSES_PER_HOST, job.procs_per_node)
    # To the toolkit, an empty list of groups would mean that no host is part of the distribution.
    encoded = {name: json.dumps(value) for name, value in settings.items() if value not in (None, [])}
    request: dict[str, Any] = {
        "TrainingJobName": job.name if job.is_named else _unique_name(job.name),
        "RoleArn": options.role,
        "AlgorithmSpecification": {
            "TrainingImage": options.image,
            "ContainerEntrypoint": [options.python, "-m", "distcore_sagemaker.container"],
        },
        "HyperParameters": encoded | payload.to_hyperparameters(),
        "ResourceConfig": {**_hosts(job, options), "VolumeSizeInGB": options.volume_size_gb},
        "OutputDataConfig": {"S3OutputPath": options.output_path},
        "StoppingCondition": {"MaxRuntimeInSeconds": options.max_runtime_seconds},
    }
    if options.inputs:
        request["InputDataConfig"] = [_channel(name, uri) for name, uri in options.inputs.items()]
    findings += _merge_fields(request, options.request or {}, "")
    if findings:
        raise distcore.ConfigError(findings)
    request["AlgorithmSpecification"].setdefault("TrainingInputMode", "File")
    channels = request.get("InputDataConfig", [])
    if job.snapshot is not None and isinstance(channels, list):
        channel = _channel(SNAPSHOT_CHANNEL, snapshot_uri(job.snapshot, options)) | {"InputMode": "File"}
        request["InputDataConfig"] = [*channels, channel]
    return request


def warnings_for(job: distcore.Job) -> Iterator[Finding]:
    if (job.grace or 0) > _SECONDS_AFTER_TERM:
        message = f"SageMaker kills a job {_SECONDS_AFTER_TERM} s after asking it to stop, whatever --grace says"
        yield Finding.warning("grace-too-long", "--grace", message, f"save within {_DEFAULT_GRACE} s")


def snapshot_folder(snapshot: distcore.Snapshot) -> str:
    """Every image has a writable /tmp, and SageMaker uploads nothing from it."""
    return f"/tmp/distcore-snapshot-{snapshot.id}"


def snapshot_uri(snapshot: distcore.Snapshot, options: SageMakerOptions) -> str:
    """Under the output path, which the job's role can already reach."""
    return f"{(options.output_path or '').rstrip('/')}/distcore-snapshots/{snapshot.id}/{SNAPSHOT_ARCHIVE}"


def _unique_name(name: str) -> str:
    """SageMaker never lets a name be used twice, and a sweep submits several jobs in a second."""
    return f"{name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def _hosts(job: distcore.Job, options: SageMakerOptions) -> dict[str, object]:
    if not options.instance_groups:
        return {"InstanceType": options.instance_type, "InstanceCount": job.nodes}
    groups = [
        {"InstanceGroupName": group.name, "InstanceType": group.instance_type, "InstanceCount": group.count}
        for group in options.instance_groups
    ]
    return {"InstanceGroups": groups}


def _channel(name: str, uri: str) -> dict[str, object]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _merge_fields(request: dict[str, object], extra: Mapping[str, object], path: str) -> Iterator[Finding]:
    """Add the user's own fields. They may not replace a field that distcore has set."""
    for name, value in extra.items():
        ours = request.get(name)
        if isinstance(value, Mapping) and isinstance(ours, dict):
            yield from _merge_fields(ours, value, f"{path}{name}.")
        elif name in request:
            hint = f"use {ORIGINS[path + name]}" if path + name in ORIGINS else "remove it"
            yield Finding.error("conflicting-keys", f"sagemaker.request.{path}{name}", "distcore sets this field", hint)
        else:
            request[name] = value


def _check(job: distcore.Job, options: SageMakerOptions, payload: Payload) -> Iterator[Finding]:
    for name in ("image", "role", "output_path", "instance_groups" if options.instance_groups else "instance_type"):
        if getattr(options, name) is None:
            yield Finding.error("missing-key", f"sagemaker.{name}", "a training job needs it", f"set sagemaker.{name}")
    if not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", job.name):
        hint = "pass --name with up to 63 letters, digits and inner dashes"
        yield Finding.error("invalid-name", "", f"{job.name[:80]!r} cannot name a training job", hint)
    size = len(job.config) + len(json.dumps(job.arguments))
    if size > _LARGEST_PAYLOAD:
        message = f"the config and the arguments have {size:,} characters, and a job can carry {_LARGEST_PAYLOAD:,}"
        yield Finding.error("job-too-large", "", message, "move the bulk to a file in the image or in an input channel")
    if job.snapshot is not None and not (options.output_path or "s3://").startswith("s3://"):
        message = "the snapshot is stored under this path, which must be an S3 URI"
        yield Finding.error("invalid-value", "sagemaker.output_path", message, "write s3://BUCKET/PREFIX")
    flags = [flag for flag in payload.launcher_flags if flag not in ("--module", "--no-python")]
    if payload.uses_toolkit and flags:
        message = f"SageMaker's toolkit starts the ranks of this distribution, and has no {flags[0].partition('=')[0]}"
        hint = "drop the flag, or enable no strategy but torch_distributed"
        yield Finding.error("unsupported-setting", "sagemaker.distribution", message, hint)
