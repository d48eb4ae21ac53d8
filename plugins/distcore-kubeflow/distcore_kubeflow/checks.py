"""Find what a cluster would refuse, or would accept and then never run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import distcore
from distcore_kubeflow.kinds import TRAIN_JOB, Kind
from distcore_kubeflow.options import KubeflowOptions
from distcore_kubeflow.template import (
    DNS_LABEL,
    KEY,
    RESERVED,
    check_shape,
    check_template,
    devices_of,
    reserved_variable,
    training_container,
    without_nulls,
)

Finding = distcore.Finding

_LABEL_VALUE = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_LABEL_NAME = rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_LABEL_VALUE}"
_RUN_POLICY_CHOICES = {
    "cleanPodPolicy": ("None", "Running", "All"),
    "managedBy": ("kubeflow.org/training-operator", "kueue.x-k8s.io/multikueue"),
}
# Linux cannot start a program with a longer argument or variable.
_LONGEST_STRING = 128 * 1024 - len("DISTCORE_CONFIG=\0")
_MAX_TRAIN_JOB_ARGUMENTS = 128
#: The ``backoffLimit`` of a Kubernetes Job, which Trainer's own runtimes leave as it is.
_DEFAULT_BACKOFF_LIMIT = 6


def check_options(options: KubeflowOptions, kind: Kind, plan: distcore.Plan) -> Iterator[Finding]:
    if options.namespace is not None and not DNS_LABEL.fullmatch(options.namespace):
        hint = "use up to 63 lower-case letters, digits and dashes"
        yield Finding.error("invalid-name", "kubeflow.namespace", f"{options.namespace!r} is not a DNS label", hint)
    if options.image is not None and not re.fullmatch(r"[A-Za-z0-9_.:/@+-]{1,500}", options.image):
        yield Finding.error("invalid-value", "kubeflow.image", "not an image's name", "write REGISTRY/NAME:TAG")
    unused = ["run_policy", "restarts"] if kind is TRAIN_JOB else ["runtime"]
    for name in unused:
        if getattr(options, name):
            message = f"a {kind.name} has no {name}"
            hint = "remove it, or change kubeflow.kind"
            yield Finding.error("unsupported-setting", f"kubeflow.{name}", message, hint)
    for name, choices in _RUN_POLICY_CHOICES.items():
        if (options.run_policy or {}).get(name) not in (None, *choices):
            hint = distcore.did_you_mean("", choices)
            yield Finding.error("invalid-value", f"kubeflow.run_policy.{name}", "the operator has no such value", hint)
    yield from _check_labels(options.labels or {}, "kubeflow.labels")
    yield from (reserved_variable(f"env.{name}", name) for name in plan.env if RESERVED.fullmatch(name))

    template = without_nulls(options.pod_template or {})
    type_errors = list(check_shape(template))
    if type_errors:
        yield from type_errors
        return
    yield from check_template(template, kind, options.image)
    yield from _check_restarts(options, kind, template.get("spec", {}).get("restartPolicy"), plan.resources.nodes or 1)
    yield from _check_labels(template.get("metadata", {}).get("labels", {}), f"{KEY}.metadata.labels")
    yield from _check_devices(devices_of(training_container(template, kind) or {}), plan)


def check_job(job: distcore.Job, options: KubeflowOptions, kind: Kind) -> Iterator[Finding]:
    """The checks that need the job's name and arguments, and so apply only to a submission."""
    container = training_container(without_nulls(options.pod_template or {}), kind) or {}
    if not (options.image or container.get("image")):
        hint = "set it to an image that has distcore and distcore-kubeflow"
        yield Finding.error("missing-key", "kubeflow.image", "the job needs an image", hint)
    longest = 63 - len(kind.pod_suffix.format(last=job.nodes - 1))
    if len(job.name) > longest or not (DNS_LABEL.fullmatch(job.name) and job.name[0].isalpha()):
        hint = f"pass --name with up to {longest} lower-case letters, digits and dashes, starting with a letter"
        yield Finding.error("invalid-name", "", f"{job.name[:80]!r} cannot name a {kind.name} and its pods", hint)
    if any(re.search("[\0\ud800-\udfff]", argument) for argument in job.arguments):
        yield Finding.error("invalid-value", "", "an argument is not UTF-8 text, so no manifest can hold it", "fix it")
    if any(len(text.encode(errors="replace")) > _LONGEST_STRING for text in (job.config, *job.arguments)):
        message = (
            f"the config or an argument is longer than the {_LONGEST_STRING:,} bytes that a container can be given"
        )
        yield Finding.error("job-too-large", "", message, "move the bulk to a file in the image or on a volume")
    if kind is TRAIN_JOB and len(job.arguments) > _MAX_TRAIN_JOB_ARGUMENTS:
        message = f"a TrainJob takes {_MAX_TRAIN_JOB_ARGUMENTS} arguments, and this one has {len(job.arguments)}"
        yield Finding.error("job-too-large", "", message, "write them as --name=value, or use PyTorchJob")


def _check_restarts(options: KubeflowOptions, kind: Kind, policy: object, nodes: int) -> Iterator[Finding]:
    """One failure or stop restarts every pod, and a job fails once their restarts add up to its ``backoffLimit``."""
    limit = (options.run_policy or {}).get("backoffLimit")
    key = "kubeflow.run_policy.backoffLimit"
    if kind is TRAIN_JOB:
        if nodes >= _DEFAULT_BACKOFF_LIMIT and options.runtime is None:
            message = (
                f"the runtime's backoffLimit, {_DEFAULT_BACKOFF_LIMIT} by default, counts the restarts of all {nodes} "
                "pods together, so the job will not come back after a failure or an eviction"
            )
            hint = f"name a runtime whose backoffLimit is above {nodes}, or use a PyTorchJob with kubeflow.restarts"
            yield Finding.warning("never-restarts", "kubeflow.runtime", message, hint)
    elif options.restarts and limit is not None:
        yield Finding.error("conflicting-keys", key, "kubeflow.restarts sets it", "remove one of them")
    elif options.restarts and policy not in (None, "OnFailure"):
        message = "kubeflow.restarts sets it to OnFailure"
        yield Finding.error("conflicting-keys", f"{KEY}.spec.restartPolicy", message, "remove one of them")
    elif policy == "OnFailure" and isinstance(limit, int) and 0 < limit <= nodes:
        message = f"it counts the restarts of all {nodes} pod(s) together, so the first failure would end the job"
        yield Finding.warning("never-restarts", key, message, f"remove it, and set kubeflow.restarts to {limit}")


def _check_labels(labels: Mapping[str, object], key: str) -> Iterator[Finding]:
    for name, value in labels.items():
        if not (re.fullmatch(_LABEL_NAME, name) and isinstance(value, str) and re.fullmatch(f"|{_LABEL_VALUE}", value)):
            hint = "use up to 63 letters, digits, '-', '_' and '.', and put a number in quotes"
            yield Finding.error("invalid-value", f"{key}.{name}", "not a Kubernetes label", hint)


def _check_devices(devices: Mapping[str, object], plan: distcore.Plan) -> Iterator[Finding]:
    accelerator = plan.resources.accelerator
    procs = plan.resources.procs_per_node or 1
    if accelerator in ("npu", "xpu") and not devices:
        hint = "add your device plugin's resource to the container's resources.limits"
        yield Finding.warning("too-few-devices", KEY, f"the pods ask for no {accelerator}", hint)
    counts = [int(count) for count in map(str, devices.values()) if re.fullmatch("[0-9]{1,9}", count)]
    if accelerator != "cpu" and counts and max(counts) < procs and (accelerator != "auto" or "gpu" in str(devices)):
        message = f"each pod runs {procs} processes, but asks for {max(counts)} of {' and '.join(devices)}"
        yield Finding.error("too-few-devices", KEY, message, f"ask for {procs}, or lower resources.procs_per_node")
    elif plan.world_source != "smallest":
        yield from _idle_gpus(devices, 0 if accelerator == "cpu" else procs)


def check_gpu_request(job: distcore.Job, options: KubeflowOptions, kind: Kind) -> Iterator[Finding]:
    """The warnings that show only once the job's number of workers is settled."""
    if job.plan.world_source == "smallest" and job.procs_per_node:
        container = training_container(without_nulls(options.pod_template or {}), kind) or {}
        yield from _idle_gpus(devices_of(container), job.procs_per_node)


def _idle_gpus(devices: Mapping[str, object], used: int) -> Iterator[Finding]:
    # A resource such as volcano.sh/vgpu-memory counts something other than GPUs.
    given = sum(int(str(count)) for name, count in devices.items() if name.endswith("/gpu") and str(count).isdecimal())
    if given > used:
        hint = f"ask for {used}" + (f", or set resources.procs_per_node to {given}" if used else "")
        yield Finding.warning("idle-gpus", KEY, f"each pod is given {given} GPU(s) and uses {used}", hint)
