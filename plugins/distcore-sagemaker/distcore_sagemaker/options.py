"""The ``sagemaker`` section."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import distcore

Positive = Annotated[int, BeforeValidator(distcore.as_integer), Field(gt=0)]


class InstanceGroup(distcore.Options):
    """Some hosts of one type."""

    name: str = Field(min_length=1, max_length=64, description="What `distribution.instance_groups` calls it.")
    instance_type: str = Field(description="The type of its instances.")
    count: Positive = Field(description="How many there are.")


class SageMakerOptions(distcore.Options):
    """What ``distcore submit --to sagemaker`` puts in the request."""

    image: str | None = Field(
        None, description="The image with distcore and this plugin, and the script if there is no snapshot. Required."
    )
    role: str | None = Field(None, description="The ARN of the job's execution role. `submit` needs it.")
    output_path: str | None = Field(None, description="The S3 URI for what the job saves. `submit` needs it.")
    instance_type: str | None = Field(
        None, description="The type of each of the `resources.nodes` hosts. `submit` needs it, or `instance_groups`."
    )
    instance_groups: list[InstanceGroup] | None = Field(
        None,
        min_length=1,
        max_length=5,
        description="Hosts of several types, each as `name`, `instance_type`, `count`.",
    )
    distribution: dict[str, Any] | None = Field(None, description="The SageMaker SDK's `distribution` dict.")
    inputs: dict[str, str] | None = Field(None, description="For each input channel's name, its S3 prefix.")
    volume_size_gb: Positive = Field(30, description="Each host's storage.")
    max_runtime_seconds: Positive = Field(86400, description="The job's time limit.")
    region: str | None = Field(None, pattern=r"^[a-z0-9-]+$", description="Default: that of your AWS configuration.")
    python: str = Field("python", min_length=1, description="The interpreter in the image.")
    request: dict[str, Any] | None = Field(
        None, description="Any other CreateTrainingJob fields, such as `VpcConfig` or `Tags`, in the API's spelling."
    )
