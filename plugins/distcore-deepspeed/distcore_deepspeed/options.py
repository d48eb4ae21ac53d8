"""The ``deepspeed`` section of a config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pydantic

import distcore
from distcore_deepspeed.config.build import DEFAULT_NVME_PATH
from distcore_deepspeed.config.secrets import hide_secrets, map_secrets


class DeepSpeedOptions(distcore.Options):
    config: dict[str, Any] = pydantic.Field(
        default_factory=dict, description="Keys of DeepSpeed's own JSON, which are passed on to it."
    )
    nvme_path: str | None = pydantic.Field(
        None,
        min_length=1,
        description=f"The folder for the swap files of `offload: nvme`; by default `{DEFAULT_NVME_PATH}`.",
    )

    @pydantic.field_validator("config", mode="before")
    @classmethod
    def _hide_secrets(cls, value: object) -> object:
        if value is None:
            return {}
        return hide_secrets(value) if isinstance(value, Mapping) else value

    @pydantic.field_serializer("config", when_used="json")
    def _mask_secrets(self, config: dict[str, Any]) -> dict[str, Any]:
        return map_secrets(config, is_revealed=False)
