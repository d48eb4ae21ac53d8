"""What differs between Kubeflow's three kinds of job."""

from __future__ import annotations

from dataclasses import dataclass

import distcore


@dataclass(frozen=True, kw_only=True)
class Kind:
    """One kind of job."""

    name: str
    api_version: str
    #: The operator injects its variables into the container with this name.
    container: str
    #: The label that holds the job's name on each of its pods.
    job_label: str
    #: The suffix that turns the job's name into its last pod's. The result must still be a DNS label.
    pod_suffix: str


PYTORCH_JOB = Kind(
    name="PyTorchJob",
    api_version="kubeflow.org/v1",
    container="pytorch",
    job_label="training.kubeflow.org/job-name",
    pod_suffix="-worker-{last}",
)
PADDLE_JOB = Kind(
    name="PaddleJob",
    api_version="kubeflow.org/v1",
    container="paddle",
    job_label="training.kubeflow.org/job-name",
    pod_suffix="-worker-{last}",
)
TRAIN_JOB = Kind(
    name="TrainJob",
    api_version="trainer.kubeflow.org/v1alpha1",
    container="node",
    job_label="jobset.sigs.k8s.io/jobset-name",
    pod_suffix="-node-0-{last}-xxxxx",
)
KINDS = {kind.name: kind for kind in (PYTORCH_JOB, PADDLE_JOB, TRAIN_JOB)}


def kind_for(name: str | None, backend: str | None) -> Kind:
    if name:
        return KINDS[name]
    return PADDLE_JOB if backend == "paddle" else PYTORCH_JOB


def pod_pattern(kind: Kind, node: int) -> str:
    """A regular expression for the end of the name of a node's pod."""
    if kind is TRAIN_JOB:
        return rf"-node-0-{node}-\w+$"
    if kind is PADDLE_JOB:
        return rf"-worker-{node}$"
    return rf"-worker-{node - 1}$" if node else "-master-0$"


def parse_job_id(job_id: str) -> tuple[Kind, str]:
    resource, _, name = job_id.partition("/")
    for kind in KINDS.values():
        if resource == kind.name.lower() and name:
            return kind, name
    raise distcore.SubmitError(f"{job_id!r} is not a job's id, such as pytorchjob/NAME")
