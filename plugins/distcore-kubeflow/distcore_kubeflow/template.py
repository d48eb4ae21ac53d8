"""Read a pod template, and check it for mistakes that the API server accepts but a webhook or the kubelet refuses."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import distcore
from distcore_kubeflow.kinds import TRAIN_JOB, Kind

Finding = distcore.Finding
#: A Kubernetes object, or a part of one, as JSON data. Its schema is the API server's.
Resource = dict[str, Any]

KEY = "kubeflow.pod_template"
DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
RESERVED = re.compile(
    r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT|RDZV_ENDPOINT)|PADDLE_(MASTER|NNODES|JOB_ID|RANK)"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|DISTCORE_CONFIG"
)
# Network adapters, and a few other devices that pods request in the same way as GPUs.
_NOT_AN_ACCELERATOR = re.compile(
    r"rdma|roce|sriov|hostdev|infiniband|mellanox|mlnx|network|nic|(^|[^a-z])(efa|eni|ib|hca|vf|cxi|fuse|kvm|tun)($|[^a-z])",
    re.IGNORECASE,
)
_RESTART_POLICIES = ("Never", "OnFailure", "ExitCode")
# The only fields that a TrainJob may change in its runtime's pods and containers.
_TRAIN_JOB_POD = {
    *("affinity", "containers", "imagePullSecrets", "initContainers", "nodeSelector", "schedulingGates"),
    *("securityContext", "serviceAccountName", "terminationGracePeriodSeconds", "tolerations", "volumes"),
}
_TRAIN_JOB_PATCH = {"name", "env", "securityContext", "volumeMounts"}
# The parts of a template that are read or added to here. The API server checks the rest.
_CONTAINER = {
    "name": str,
    "image": str,
    "env": [{"name": str, "value": str}],
    "resources": {"limits": {}, "requests": {}},
    "volumeMounts": [{"name": str}],
}
_SHAPE = {
    "metadata": {"labels": {}, "annotations": {}},
    "spec": {"containers": [_CONTAINER], "initContainers": [_CONTAINER], "volumes": [{"name": str}]},
}
_TYPES: dict[type, tuple[str, str]] = {
    str: ("text", "put the value in quotes"),
    list: ("a list", "start each item with '- '"),
    dict: ("a mapping", "write it as in a Kubernetes pod"),
}


def without_nulls(resource: Mapping[str, object]) -> Resource:
    """A deep copy without the keys whose value is null, which Kubernetes treats as absent."""

    def copy(value: object) -> object:
        if isinstance(value, Mapping):
            return without_nulls(value)
        return [copy(item) for item in value] if isinstance(value, list) else value

    return {key: copy(value) for key, value in resource.items() if value is not None}


def training_container(template: Resource, kind: Kind) -> Resource | None:
    """The container that has the name which the operator expects, or has no name."""
    containers = template.get("spec", {}).get("containers", [])
    return next(
        (container for container in containers if container.get("name", kind.container) == kind.container), None
    )


def devices_of(container: Resource) -> dict[str, object]:
    """The accelerators that a container asks for: each vendor's resource that is not known to be something else."""
    resources = container.get("resources", {})
    asked = {**resources.get("requests", {}), **resources.get("limits", {})}
    return {name: count for name, count in asked.items() if "/" in name and not _NOT_AN_ACCELERATOR.search(name)}


def check_shape(value: object, shape: object = _SHAPE, key: str = KEY) -> Iterator[Finding]:
    expected = str if shape is str else type(shape)
    if not isinstance(value, expected):
        wanted, hint = _TYPES[expected]
        yield Finding.error("invalid-value", key, f"expected {wanted}", hint)
    elif isinstance(value, list) and isinstance(shape, list):
        for index, item in enumerate(value):
            yield from check_shape(item, shape[0], f"{key}.{index}")
    elif isinstance(value, dict) and isinstance(shape, dict):
        for name in (name for name in shape if name in value):
            yield from check_shape(value[name], shape[name], f"{key}.{name}")


def check_template(template: Resource, kind: Kind, image: str | None) -> Iterator[Finding]:
    """``template`` has passed ``check_shape``."""
    for name in (name for name in template if name not in _SHAPE):
        message = "a pod template has only metadata and spec"
        yield Finding.error("unknown-key", f"{KEY}.{name}", message, f"a pod's fields go under {KEY}.spec")
    spec = template.get("spec", {})
    main = training_container(template, kind)
    if kind is TRAIN_JOB:
        yield from _check_patchable(spec, _TRAIN_JOB_POD, f"{KEY}.spec")
    elif spec.get("restartPolicy", "Never") not in _RESTART_POLICIES:
        hint = distcore.did_you_mean("", _RESTART_POLICIES)
        yield Finding.error("invalid-value", f"{KEY}.spec.restartPolicy", "not a restart policy for a job", hint)
    names: set[str] = set()
    for group in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(group, [])):
            key = f"{KEY}.spec.{group}.{index}"
            name = container.get("name", kind.container)
            if name in names or not DNS_LABEL.fullmatch(name):
                message = f"the container's name {name!r} is taken, or is not a DNS label"
                yield Finding.error("invalid-name", f"{key}.name", message, "give each a lower-case name of its own")
            names.add(name)
            if main is not None and container is main:
                yield from _check_training_container(container, key, kind, image)
            elif group == "containers" and main is None:
                yield _no_training_container(container, key, kind, image)
            elif kind is not TRAIN_JOB and "image" not in container:
                yield Finding.error("missing-key", f"{key}.image", f"the container {name!r} has no image", "set it")
            if kind is not TRAIN_JOB:  # a TrainJob's runtime may have volumes of its own
                yield from _check_mounts(container, key, spec)
            else:
                allowed = _TRAIN_JOB_PATCH | ({"image", "resources", "command", "args"} if container is main else set())
                yield from _check_patchable(container, allowed, key)


def reserved_variable(key: str, name: str) -> Finding:
    message = f"{name} is set by the operator or by distcore"
    return Finding.error("reserved-variable", key, message, "remove it; resources sets the job's size")


def _check_training_container(container: Resource, key: str, kind: Kind, image: str | None) -> Iterator[Finding]:
    for name in ("command", "args"):
        if name in container:
            message = f"`distcore submit` sets the {name} of {kind.container!r}"
            hint = "remove it"
            yield Finding.error("conflicting-keys", f"{key}.{name}", message, hint)
    if image and container.get("image", image) != image:
        yield Finding.error("conflicting-keys", f"{key}.image", "kubeflow.image names another image", "remove one")
    for index, variable in enumerate(container.get("env", [])):
        if RESERVED.fullmatch(variable.get("name", "")):
            yield reserved_variable(f"{key}.env.{index}.name", variable["name"])


def _no_training_container(container: Resource, key: str, kind: Kind, image: str | None) -> Finding:
    """With an image of its own, a container is likely a sidecar. Otherwise it is a misnamed training container."""
    is_sidecar = image and container.get("image", image) != image
    message = f"a {kind.name} trains in the container {kind.container!r}, so {container['name']!r} would run beside it"
    hint = f"name it {kind.container!r} or drop its name; for a sidecar, also list '- name: {kind.container}'"
    if is_sidecar:
        return Finding.warning("container-name", f"{key}.name", message, hint)
    return Finding.error("container-name", f"{key}.name", message, hint)


def _check_mounts(container: Resource, key: str, spec: Resource) -> Iterator[Finding]:
    volumes = [volume.get("name", "") for volume in spec.get("volumes", [])]
    for index, mount in enumerate(container.get("volumeMounts", [])):
        name = mount.get("name", "")
        if name not in volumes:
            hint = distcore.did_you_mean(name, volumes) if volumes else f"add it to {KEY}.spec.volumes"
            yield Finding.error("invalid-value", f"{key}.volumeMounts.{index}.name", f"no volume is {name!r}", hint)


def _check_patchable(values: Resource, allowed: set[str], key: str) -> Iterator[Finding]:
    for name in (name for name in values if name not in allowed):
        message = f"a TrainJob cannot set {name} here, only {', '.join(sorted(allowed - {'command', 'args'}))}"
        yield Finding.error("unsupported-setting", f"{key}.{name}", message, "set it in the runtime, or use PyTorchJob")
