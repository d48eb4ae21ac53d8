"""What the three syntaxes share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from distcore.errors import ConfigError
from distcore.findings import Finding

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


@dataclass
class Document:
    data: Any
    #: The line of each dotted key.
    lines: dict[str, int] = field(default_factory=dict)
    #: Each key that a mapping has twice, with the line of the later one.
    repeats: list[tuple[str, int]] = field(default_factory=list)


def refusal(code: str, message: str, hint: str, line: int | None = None) -> ConfigError:
    return ConfigError(Finding(severity="error", code=code, message=message, hint=hint, line=line))


def scalar(text: str) -> Any:
    """An unquoted value by YAML 1.2's rules, in which ``no`` and ``12:00:00`` are text.

    So is a number with a leading zero, which is octal to some tools and an account's name to others.
    """
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 100:
        return text
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*|0x[0-9a-fA-F]+|0o[0-7]+)", text):
        return int(text, 0)
    if re.fullmatch(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", text):
        return float(text)
    return text
