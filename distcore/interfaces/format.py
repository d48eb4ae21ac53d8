"""What a plugin implements to make another tool's config file a distcore config."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from distcore.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Translation:
    """A Format's translation of a file."""

    #: distcore's keys, nested or dotted.
    values: Mapping[str, Any]
    #: Problems, under the file's own dotted keys, so that the core can find their lines.
    findings: Sequence[Finding] = ()
    #: For each of distcore's dotted keys, the file's key that it came from. ``""`` stands for the whole file.
    origins: Mapping[str, str] = field(default_factory=dict)


class Format(ABC):
    """Another tool's config, recognised by its content."""

    #: The format's name, for messages.
    name: ClassVar[str]
    #: Whether the tool takes the last of a repeated key, which is then a warning. Otherwise it is an error.
    allows_repeated_keys: ClassVar[bool] = True

    @abstractmethod
    def recognises(self, data: Mapping[str, Any]) -> bool:
        """Whether ``data`` has keys that only this tool uses."""

    @abstractmethod
    def read(self, data: Mapping[str, Any]) -> Translation | tuple[Mapping[str, Any], Sequence[Finding]]:
        """Translate ``data``, resolving it as its own tool does. A ``(values, findings)`` pair is accepted too."""
