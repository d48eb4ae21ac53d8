"""What the code that resolves and launches a job needs from the installed plugins."""

from __future__ import annotations

from typing import Any, Literal, Protocol

from distcore.findings import Finding

Kind = Literal["strategies", "parallel_configs", "environments", "formats", "targets"]


class Plugins(Protocol):
    """The installed plugins. ``Registry`` implements it."""

    def classes(self, kind: Kind) -> list[Any]:
        """Every class of that kind from the plugins that work."""

    def find(self, kind: Kind, name: str) -> Any | None:
        """The class with that name. Raises PluginError if two plugins provide it, or its plugin is broken."""

    def call(self, hook: str, **arguments: object) -> list[Finding]:
        """Run a hook that returns findings. An exception in it becomes an error finding."""

    def is_installed(self, plugin: str) -> bool:
        """Whether that plugin is installed and not disabled, working or not."""

    def failures(self) -> dict[str, str]:
        """The error of each broken plugin."""
