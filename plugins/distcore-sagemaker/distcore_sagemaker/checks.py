"""Check the ``sagemaker`` section, without any AWS library."""

from __future__ import annotations

import re
from collections.abc import Iterator

import distcore
from distcore_sagemaker.distribution import (
    Distribution,
    check_hardware,
    enabled_strategies,
    is_enabled,
    read_distribution,
    with_key_prefix,
)
from distcore_sagemaker.options import SageMakerOptions

Finding = distcore.Finding

_KEY = "sagemaker.distribution"
_S3 = (r"(https|s3)://[^/]+/?.*", "s3://BUCKET/PREFIX")
_INSTANCE = (r"ml\.[a-z0-9-]+\.[a-z0-9-]+", "a type such as ml.g5.12xlarge")
_FORMS = {
    "image": (r"[A-Za-z0-9_.:/@+-]{1,255}", "REGISTRY/NAME:TAG"),
    "role": (r"arn:aws[a-z-]*:iam::[0-9]{12}:role/\S+", "arn:aws:iam::ACCOUNT:role/NAME"),
    "output_path": _S3,
    "instance_type": _INSTANCE,
}


def check_options(options: SageMakerOptions, plan: distcore.Plan) -> Iterator[Finding]:
    groups = options.instance_groups or []
    texts = [(name, getattr(options, name), form) for name, form in _FORMS.items()]
    texts += [(f"inputs.{name}", uri, _S3) for name, uri in (options.inputs or {}).items()]
    texts += [(f"instance_groups.{n}.instance_type", group.instance_type, _INSTANCE) for n, group in enumerate(groups)]
    for key, text, (pattern, form) in texts:
        if text is not None and not re.fullmatch(pattern, text):
            message = f"SageMaker does not accept {text[:80]!r} here"
            yield Finding.error("invalid-value", f"sagemaker.{key}", message, f"write {form}")
    if groups and options.instance_type:
        message = "instance_type and instance_groups both describe the hosts"
        yield Finding.error("conflicting-keys", "sagemaker.instance_type", message, "remove one")
    if len({group.name for group in groups}) < len(groups):
        yield Finding.error("invalid-value", "sagemaker.instance_groups", "two groups have one name", "rename one")

    distribution, findings = read_distribution(options.distribution or {})
    yield from with_key_prefix(_KEY, findings)
    if findings:
        return
    types = [options.instance_type, *(group.instance_type for group in groups)]
    yield from with_key_prefix(_KEY, check_hardware(distribution, types, options.image))
    yield from _check_groups(distribution, options, plan)
    asked = distribution["mpi"].get("processes_per_host") if is_enabled(distribution, "mpi") else None
    procs = plan.resources.procs_per_node
    if asked and procs and asked != procs and (plan.world_source != "smallest" or asked % procs):
        message = f"processes_per_host is {asked}, but the {plan.world_source} give each host {procs}"
        yield Finding.error("conflicting-keys", f"{_KEY}.mpi.processes_per_host", message, "make them agree")


def _check_groups(distribution: Distribution, options: SageMakerOptions, plan: distcore.Plan) -> Iterator[Finding]:
    counts = {group.name: group.count for group in options.instance_groups or []}
    training_groups = distribution.get("instance_groups") or []
    if not counts and not options.instance_type:  # the hosts are described elsewhere
        return
    unknown = [name for name in training_groups if name not in counts]
    if unknown:
        message = f"sagemaker.instance_groups has no group {unknown[0]!r}"
        yield Finding.error(
            "invalid-value", f"{_KEY}.instance_groups", message, distcore.did_you_mean(unknown[0], counts)
        )
    elif len(set(training_groups)) < len(training_groups):
        yield Finding.error("invalid-value", f"{_KEY}.instance_groups", "a group is named twice", "name it once")
    elif len(counts) > 1 and not training_groups and enabled_strategies(distribution):
        message = "SageMaker would run each instance group as a job of its own"
        yield Finding.error("missing-key", f"{_KEY}.instance_groups", message, "name the groups that train")
    elif counts:
        hosts = sum(counts[name] for name in training_groups or counts)
        if hosts != plan.resources.nodes:
            message = f"the groups that train have {hosts} hosts, but the job has {plan.resources.nodes} node(s)"
            yield Finding.error("world-mismatch", "resources.nodes", message, f"set resources.nodes to {hosts}")
