"""Write a checked job as a PyTorchJob, a PaddleJob or a TrainJob."""

from __future__ import annotations

import base64
import json
import math
import posixpath
import re

import distcore
from distcore_kubeflow.kinds import PADDLE_JOB, PYTORCH_JOB, TRAIN_JOB, Kind
from distcore_kubeflow.options import KubeflowOptions
from distcore_kubeflow.template import Resource, devices_of, training_container, without_nulls
from distcore_kubeflow.yaml import to_yaml

DOCUMENT_SEPARATOR = "\n---\n"
_REPLICA_INDEX = "metadata.labels['training.kubeflow.org/replica-index']"
#: The operator takes exit code 0 for success, and its ExitCode policy retries only codes from 128 up.
_STOPPED_CODE = 128 + 15
#: Trainer's webhook requires the form DOMAIN/PATH.
_PATCH_MANAGER = "distcore.dev/submit"
_SHARED_MEMORY = "distcore-shared-memory"
_ARCHIVE_FOLDER = "/distcore/archive"
_ARCHIVE_NAME = "snapshot.tar.gz"
_CODE_FOLDER = "/distcore/code"
_LARGEST_CONFIG_MAP = 2**20
_DEFAULT_TERMINATION_SECONDS = 30


def render(job: distcore.Job, options: KubeflowOptions, kind: Kind) -> str:
    template = without_nulls(options.pod_template or {})
    container = _fill_container(template, job, options, kind)
    _add_defaults(template, container)
    _share_grace(template, container, job.grace)
    config_map = job.snapshot and _add_snapshot(template, container, job.snapshot, options)
    spec = _train_job(template, container, job, options) if kind is TRAIN_JOB else _v1_job(template, job, options, kind)
    metadata = _non_empty(
        name=job.name,
        generateName=None if job.is_named else f"{job.name}-",  # used only if the name is taken
        namespace=options.namespace,
        labels=options.labels,
    )
    text = to_yaml({"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec})
    # JSON is also YAML, and is far quicker to write and read for a megabyte of base64.
    return text.rstrip("\n") + DOCUMENT_SEPARATOR + json.dumps(config_map, indent=2) + "\n" if config_map else text


def snapshot_folder(snapshot: distcore.Snapshot) -> str:
    return f"{_CODE_FOLDER}/{snapshot.id}"


def has_only_default_patch(manifest: Resource) -> bool:
    """Whether a TrainJob's patch holds nothing that the user asked for."""
    container: Resource = {"name": TRAIN_JOB.container}
    template = {"spec": {"containers": [container]}}
    _add_defaults(template, container)
    return bool(manifest["spec"].get("runtimePatches") == [_runtime_patch(template)])


def _share_grace(template: Resource, container: Resource, grace: float | None) -> None:
    """Tell the kubelet of a long ``--grace``, or else the launcher of the kubelet's time."""
    key = "terminationGracePeriodSeconds"
    if grace is None:
        if key in template["spec"]:
            _set_default_variable(container["env"], "DISTCORE_CLUSTER_GRACE", template["spec"][key])
        return
    seconds = math.ceil(grace) + 5
    if seconds > _DEFAULT_TERMINATION_SECONDS:
        template["spec"].setdefault(key, seconds)


def _set_default_variable(variables: list[Resource], name: str, value: object) -> None:
    if all(variable.get("name") != name for variable in variables):
        variables.append({"name": name, "value": str(value)})


def _escape(text: str) -> str:
    """Escape text for the kubelet, which replaces ``$(NAME)`` and ``$$`` in commands and variables."""
    return re.sub(r"\$(?![{A-Za-z0-9_])", "$$", text)


def _fill_container(template: Resource, job: distcore.Job, options: KubeflowOptions, kind: Kind) -> Resource:
    container = training_container(template, kind)
    if container is None:
        container = {}
        template.setdefault("spec", {}).setdefault("containers", []).insert(0, container)
    variables: list[Resource] = [*container.get("env", []), {"name": "DISTCORE_CONFIG", "value": _escape(job.config)}]
    _set_default_variable(variables, "DISTCORE_STOPPED_CODE", _STOPPED_CODE)
    if template["spec"].get("restartPolicy") == "ExitCode":  # an evicted pod may be killed before the others stop
        _set_default_variable(variables, "DISTCORE_NODE_LOST_CODE", _STOPPED_CODE)
    if kind is PADDLE_JOB:  # its operator sets neither the pod's index nor a number of processes
        variables.append({"name": "PADDLE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _REPLICA_INDEX}}})
        variables.append({"name": "PET_NPROC_PER_NODE", "value": str(job.procs_per_node or "auto")})
    container.update(
        name=kind.container,
        image=options.image or container["image"],
        command=[_escape(options.python)],
        args=[_escape(argument) for argument in job.arguments],
        env=variables,
    )
    if job.plan.resources.accelerator == "gpu" and not devices_of(container):
        container.setdefault("resources", {}).setdefault("limits", {})["nvidia.com/gpu"] = job.procs_per_node or 1
    return container


def _add_defaults(template: Resource, container: Resource) -> None:
    # Istio's sidecar intercepts the ranks' connections, and keeps a finished pod running.
    if "sidecar.istio.io/inject" not in template.get("metadata", {}).get("labels", {}):
        template.setdefault("metadata", {}).setdefault("annotations", {}).setdefault("sidecar.istio.io/inject", "false")
    # A container's own /dev/shm has 64 MiB, which is too little for NCCL and for data loaders.
    mounted = [posixpath.normpath(str(mount.get("mountPath"))) for mount in container.get("volumeMounts", [])]
    if "/dev/shm" not in mounted and not template["spec"].get("hostIPC"):
        _mount(template, container, "/dev/shm", {"name": _SHARED_MEMORY, "emptyDir": {"medium": "Memory"}})


def _add_snapshot(
    template: Resource, container: Resource, snapshot: distcore.Snapshot, options: KubeflowOptions
) -> Resource:
    """Have the container unpack the snapshot before it starts the launcher. Return the ConfigMap that carries it."""
    archive = snapshot.archive()
    name = f"distcore-snapshot-{snapshot.id}"
    if len(archive) > _LARGEST_CONFIG_MAP:
        raise distcore.ConfigError(snapshot.too_large(len(archive), _LARGEST_CONFIG_MAP))
    _mount(template, container, _ARCHIVE_FOLDER, {"name": "distcore-archive", "configMap": {"name": name}})
    _mount(template, container, _CODE_FOLDER, {"name": "distcore-code", "emptyDir": {}})
    unpack = ["-m", "distcore_kubeflow.container", f"{_ARCHIVE_FOLDER}/{_ARCHIVE_NAME}", snapshot_folder(snapshot)]
    container["command"] += unpack
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": _non_empty(name=name, namespace=options.namespace),
        "binaryData": {_ARCHIVE_NAME: base64.b64encode(archive).decode()},
    }


def _mount(template: Resource, container: Resource, path: str, volume: Resource) -> None:
    template["spec"].setdefault("volumes", []).append(volume)
    container.setdefault("volumeMounts", []).append({"name": volume["name"], "mountPath": path})


def _v1_job(template: Resource, job: distcore.Job, options: KubeflowOptions, kind: Kind) -> Resource:
    # The operator overwrites the template's restart policy with the replica's.
    restart_policy = template["spec"].pop("restartPolicy", "OnFailure" if options.restarts else "Never")
    replica = {"restartPolicy": restart_policy, "template": template}
    # Without a Master, PyTorch's pods get no rank. With one, Paddle's operator starts parameter servers itself.
    counts = {"Master": 1, "Worker": job.nodes - 1} if kind is PYTORCH_JOB else {"Worker": job.nodes}
    replicas = {role: {"replicas": count, **replica} for role, count in counts.items() if count}
    policy = without_nulls(options.run_policy or {})
    if options.restarts:  # the operator fails the job once the restarts of all its pods add up to this
        policy["backoffLimit"] = options.restarts * job.nodes + 1
    if kind is PADDLE_JOB:
        return _non_empty(runPolicy=policy, paddleReplicaSpecs=replicas)
    return _non_empty(runPolicy=policy, nprocPerNode=str(job.procs_per_node or "auto"), pytorchReplicaSpecs=replicas)


def _train_job(template: Resource, container: Resource, job: distcore.Job, options: KubeflowOptions) -> Resource:
    """A TrainJob's pods come from its runtime. Whatever ``spec.trainer`` has no field for goes into a patch."""
    trainer = _non_empty(
        numNodes=job.nodes,
        numProcPerNode=job.procs_per_node,
        resourcesPerNode=container.pop("resources", None),
        **{name: container.pop(name) for name in ("image", "command", "args", "env")},
    )
    runtime = {"name": options.runtime or "torch-distributed"}
    return {"runtimeRef": runtime, "trainer": trainer, "runtimePatches": [_runtime_patch(template)]}


def _runtime_patch(template: Resource) -> Resource:
    containers = [container for container in template["spec"]["containers"] if container.keys() != {"name"}]
    pod_spec = _non_empty(**template["spec"] | {"containers": containers})
    pod = _non_empty(metadata=template.get("metadata"), spec=pod_spec)
    jobs = [{"name": TRAIN_JOB.container, "template": {"spec": {"template": pod}}}]
    return {"manager": _PATCH_MANAGER, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}


def _non_empty(**values: object) -> Resource:
    return {name: value for name, value in values.items() if value not in (None, {}, [])}
