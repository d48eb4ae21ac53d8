"""Find things in a pod template, and check what the API server lets through for a webhook or a pod to refuse."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import distcore
from distcore_kubeflow.kinds import TRAIN_JOB, Kind

Finding = distcore.Finding

KEY = "kubeflow.pod_template"
DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
RESERVED = re.compile(
    r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT|RDZV_ENDPOINT)|PADDLE_(MASTER|NNODES|JOB_ID|RANK)"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|DISTCORE_CONFIG"
)
_RESTART_POLICIES = ("Never", "OnFailure", "ExitCode")
# All that a TrainJob may change in its runtime's pods.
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


def without_nulls(value: Any) -> Any:
    """A copy in which, as for Kubernetes, a key with no value is not there."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def training_container(template: Mapping[str, Any], kind: Kind) -> dict[str, Any] | None:
    """The one with the operator's name for it, or with none."""
    containers = template.get("spec", {}).get("containers", [])
    return next((each for each in containers if each.get("name", kind.container) == kind.container), None)


def devices_of(container: Mapping[str, Any]) -> dict[str, Any]:
    """The accelerators that a container asks for. Network adapters have a vendor's prefix too."""
    resources = container.get("resources", {})
    asked = {**resources.get("requests", {}), **resources.get("limits", {})}
    return {name: count for name, count in asked.items() if "/" in name and not re.search("rdma|efa|sriov|nic", name)}


def check_shape(value: Any, shape: Any = _SHAPE, key: str = KEY) -> Iterator[Finding]:
    expected: Any = shape if shape is str else type(shape)
    if not isinstance(value, expected):
        wanted, hint = _TYPES[expected]
        yield Finding.error("invalid-value", key, f"expected {wanted}", hint)
    elif expected is list:
        for index, item in enumerate(value):
            yield from check_shape(item, shape[0], f"{key}.{index}")
    elif expected is dict:
        for name in (name for name in shape if name in value):
            yield from check_shape(value[name], shape[name], f"{key}.{name}")


def check_template(template: Mapping[str, Any], kind: Kind, image: str | None) -> Iterator[Finding]:
    """``template`` has passed ``check_shape``."""
    for name in (name for name in template if name not in _SHAPE):
        message = "a pod template has only metadata and spec"
        yield Finding.error("unknown-key", f"{KEY}.{name}", message, f"a pod's fields go under {KEY}.spec")
    spec, main = template.get("spec", {}), training_container(template, kind)
    if kind is TRAIN_JOB:
        yield from _unpatchable(spec, _TRAIN_JOB_POD, f"{KEY}.spec")
    elif spec.get("restartPolicy", "Never") not in _RESTART_POLICIES:
        hint = distcore.did_you_mean("", _RESTART_POLICIES)
        yield Finding.error("invalid-value", f"{KEY}.spec.restartPolicy", "not a policy with which a job ends", hint)
    names: set[str] = set()
    for group in ("containers", "initContainers"):
        for index, container in enumerate(spec.get(group, [])):
            key, name = f"{KEY}.spec.{group}.{index}", container.get("name", kind.container)
            if name in names or not DNS_LABEL.fullmatch(name):
                message = f"the container's name {name!r} is taken, or is not a DNS label"
                yield Finding.error("invalid-name", f"{key}.name", message, "give each a lower-case name of its own")
            names.add(name)
            if main is not None and container is main:
                yield from _check_training(container, key, kind, image)
            elif group == "containers" and main is None:
                yield _no_training_container(container, key, kind, image)
            elif kind is not TRAIN_JOB and "image" not in container:
                yield Finding.error("missing-key", f"{key}.image", f"the container {name!r} has no image", "set it")
            if kind is not TRAIN_JOB:  # whose runtime may have volumes of its own
                yield from _check_mounts(container, key, spec)
            else:
                allowed = _TRAIN_JOB_PATCH | ({"image", "resources", "command", "args"} if container is main else set())
                yield from _unpatchable(container, allowed, key)


def reserved_variable(key: str, name: str) -> Finding:
    message = f"{name} is set by the operator or by distcore"
    return Finding.error("reserved-variable", key, message, "remove it; resources sets the job's size")


def _check_training(container: Mapping[str, Any], key: str, kind: Kind, image: str | None) -> Iterator[Finding]:
    for name in ("command", "args"):
        if name in container:
            message, hint = f"`distcore submit` sets the {name} of {kind.container!r}", "remove it"
            yield Finding.error("conflicting-keys", f"{key}.{name}", message, hint)
    if image and container.get("image", image) != image:
        yield Finding.error("conflicting-keys", f"{key}.image", "kubeflow.image names another image", "remove one")
    for index, variable in enumerate(container.get("env", [])):
        if RESERVED.fullmatch(variable.get("name", "")):
            yield reserved_variable(f"{key}.env.{index}.name", variable["name"])


def _no_training_container(container: Mapping[str, Any], key: str, kind: Kind, image: str | None) -> Finding:
    """With an image of its own, a container is likely a sidecar. Otherwise it is the training one, misnamed."""
    is_sidecar = image and container.get("image", image) != image
    message = f"a {kind.name} trains in the container {kind.container!r}, so {container['name']!r} would run beside it"
    hint = f"name it {kind.container!r} or drop its name; for a sidecar, also list '- name: {kind.container}'"
    if is_sidecar:
        return Finding.warning("container-name", f"{key}.name", message, hint)
    return Finding.error("container-name", f"{key}.name", message, hint)


def _check_mounts(container: Mapping[str, Any], key: str, spec: Mapping[str, Any]) -> Iterator[Finding]:
    volumes = [volume.get("name", "") for volume in spec.get("volumes", [])]
    for index, mount in enumerate(container.get("volumeMounts", [])):
        if (name := mount.get("name", "")) not in volumes:
            hint = distcore.did_you_mean(name, volumes) if volumes else f"add it to {KEY}.spec.volumes"
            yield Finding.error("invalid-value", f"{key}.volumeMounts.{index}.name", f"no volume is {name!r}", hint)


def _unpatchable(values: Mapping[str, Any], allowed: set[str], key: str) -> Iterator[Finding]:
    for name in (name for name in values if name not in allowed):
        message = f"a TrainJob cannot set {name} here, only {', '.join(sorted(allowed - {'command', 'args'}))}"
        yield Finding.error("unsupported-setting", f"{key}.{name}", message, "set it in the runtime, or use PyTorchJob")
