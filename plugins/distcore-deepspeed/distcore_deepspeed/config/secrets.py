"""The credentials in DeepSpeed's config, such as ``comet.api_key``."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import distcore

_SECRET_NAME = re.compile(r"(^|_)(api_?key|access_key|token|password|passwd|secret|secret_key)$", re.IGNORECASE)


def hide_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a DeepSpeed config in which each credential is a ``distcore.Secret``, which prints as a mask."""
    return {name: _hidden(name, value) for name, value in config.items()}


def _hidden(name: object, value: object) -> object:
    if isinstance(value, Mapping):
        return hide_secrets(value)
    is_secret = isinstance(value, str) and value and _SECRET_NAME.search(str(name))
    return distcore.Secret(str(value)) if is_secret else value


def map_secrets(config: Mapping[str, Any], is_revealed: bool) -> dict[str, Any]:
    """A copy with each Secret as its real text, or as its mask. A ``${env:NAME}`` reference stays as it is."""

    def as_text(value: object) -> object:
        if isinstance(value, distcore.Secret):
            return value.reveal() if is_revealed and not value.is_reference else str(value)
        return map_secrets(value, is_revealed) if isinstance(value, Mapping) else value

    return {name: as_text(value) for name, value in config.items()}
