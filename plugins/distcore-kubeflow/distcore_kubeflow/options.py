"""The ``kubeflow`` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

import distcore
from distcore_kubeflow.kinds import KINDS


class KubeflowOptions(distcore.Options):
    """What ``distcore submit --to kubeflow`` puts in the manifest."""

    kind: Literal["PyTorchJob", "PaddleJob", "TrainJob"] | None = Field(
        None, description="The resource to create. Default: PaddleJob for the backend paddle, else PyTorchJob."
    )
    image: str | None = Field(
        None, description="The image with distcore and this plugin, and the script if there is no snapshot. Required."
    )
    namespace: str | None = Field(None, description="Default: that of kubectl's current context.")
    pod_template: dict[str, object] | None = Field(
        None, description="A Kubernetes pod template (`metadata` and `spec`) that every pod starts from."
    )
    labels: dict[str, str] | None = Field(None, description="Labels of the job itself, such as a Kueue queue's name.")
    run_policy: dict[str, object] | None = Field(
        None, description="The `runPolicy` of a PyTorchJob or PaddleJob: `suspend`, `cleanPodPolicy` and so on."
    )
    restarts: Annotated[int, BeforeValidator(distcore.as_integer), Field(ge=0, le=10_000)] = Field(
        0, description="How often a PyTorchJob or PaddleJob starts again, on all its pods, after a failure or eviction."
    )
    runtime: str | None = Field(
        None, description="The ClusterTrainingRuntime of a TrainJob, with a torch policy. Default: torch-distributed."
    )
    python: str = Field("python", min_length=1, description="The interpreter in the image.")

    @field_validator("kind", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> object:
        return next((name for name in KINDS if name.lower() == str(value).strip().lower()), value)
