"""Write a checked job as a PyTorchJob, a PaddleJob or a TrainJob."""

from __future__ import annotations

import io
import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

import distcore
from distcore_kubeflow.kinds import PADDLE_JOB, PYTORCH_JOB, TRAIN_JOB, Kind
from distcore_kubeflow.options import KubeflowOptions
from distcore_kubeflow.template import devices_of, training_container, without_nulls

_REPLICA_INDEX = "metadata.labels['training.kubeflow.org/replica-index']"


def build(job: distcore.Job, options: KubeflowOptions, kind: Kind) -> dict[str, Any]:
    template = without_nulls(options.pod_template or {})
    container = _fill_container(template, job, options, kind)
    spec = _train_job(template, container, job, options) if kind is TRAIN_JOB else _v1_job(template, job, options, kind)
    metadata = _given(name=job.name, namespace=options.namespace, labels=options.labels)
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}


def literal(text: str) -> str:
    """Escape text for the kubelet, which replaces ``$(NAME)`` and ``$$`` in commands and variables."""
    return re.sub(r"\$(?![{A-Za-z0-9_])", "$$", text)


def _fill_container(template: dict[str, Any], job: distcore.Job, options: KubeflowOptions, kind: Kind) -> Any:
    container = training_container(template, kind)
    if container is None:
        template.setdefault("spec", {}).setdefault("containers", []).insert(0, container := {})
    variables: list[dict[str, Any]] = [{"name": "DISTCORE_CONFIG", "value": literal(job.config)}]
    if kind is PADDLE_JOB:  # whose operator gives neither the pod's index nor a number of processes
        variables.append({"name": "PADDLE_RANK", "valueFrom": {"fieldRef": {"fieldPath": _REPLICA_INDEX}}})
        variables.append({"name": "PET_NPROC_PER_NODE", "value": str(job.procs_per_node or "auto")})
    container.update(
        name=kind.container,
        image=options.image or container["image"],
        command=[literal(options.python)],
        args=[literal(argument) for argument in job.arguments],
        env=[*container.get("env", []), *variables],
    )
    if job.plan.resources.accelerator == "gpu" and not devices_of(container):
        container.setdefault("resources", {}).setdefault("limits", {})["nvidia.com/gpu"] = job.procs_per_node or 1
    return container


def _v1_job(template: dict[str, Any], job: distcore.Job, options: KubeflowOptions, kind: Kind) -> dict[str, Any]:
    # The operator overwrites the template's restart policy with the replica's.
    replica = {"restartPolicy": template["spec"].pop("restartPolicy", "Never"), "template": template}
    # Without a Master, PyTorch's pods get no rank; with one, Paddle's operator starts parameter servers itself.
    counts = {"Master": 1, "Worker": job.nodes - 1} if kind is PYTORCH_JOB else {"Worker": job.nodes}
    replicas = {role: {"replicas": count, **replica} for role, count in counts.items() if count}
    policy = without_nulls(options.run_policy)
    if kind is PADDLE_JOB:
        return _given(runPolicy=policy, paddleReplicaSpecs=replicas)
    return _given(runPolicy=policy, nprocPerNode=str(job.procs_per_node or "auto"), pytorchReplicaSpecs=replicas)


def _train_job(
    template: dict[str, Any], container: dict[str, Any], job: distcore.Job, options: KubeflowOptions
) -> dict[str, Any]:
    """The runtime owns the pods. What ``trainer`` has no field for goes into a patch to them."""
    trainer = _given(
        numNodes=job.nodes,
        numProcPerNode=job.procs_per_node,
        resourcesPerNode=container.pop("resources", None),
        **{name: container.pop(name) for name in ("image", "command", "args", "env")},
    )
    containers = [each for each in template["spec"]["containers"] if each.keys() != {"name"}]
    pod = _given(metadata=template.get("metadata"), spec=_given(**template["spec"] | {"containers": containers}))
    jobs = [{"name": TRAIN_JOB.container, "template": {"spec": {"template": pod}}}]
    patch = {"manager": "distcore", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
    runtime = {"name": options.runtime or "torch-distributed"}
    return _given(runtimeRef=runtime, trainer=trainer, runtimePatches=[patch] if pod else None)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, {}, [])}


class _Representer(SafeRepresenter):
    """Quotes all text but plain words, since kubectl reads YAML 1.1, where ``no`` and ``1_0`` are not text."""

    def represent_text(self, text: str) -> Any:
        is_word = re.fullmatch(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z][\w./-]*", text, re.I | re.A)
        style = None if is_word else "'" if text.isascii() and text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Representer.add_representer(str, _Representer.represent_text)


def to_yaml(manifest: dict[str, Any]) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width, yaml.allow_unicode = _Representer, False, 2**30, False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(json.loads(json.dumps(manifest)), stream)  # a copy shares no parts, which YAML would write as aliases
    return stream.getvalue()


def from_yaml(text: str) -> Any:
    return YAML(typ="safe", pure=True).load(text)
