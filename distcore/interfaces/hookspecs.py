"""The hooks that a plugin may implement."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol

import pluggy

if TYPE_CHECKING:
    from distcore.cluster.environment import ClusterEnvironment
    from distcore.config.parallel import ParallelConfig
    from distcore.findings import Finding
    from distcore.interfaces.format import Format
    from distcore.interfaces.strategy import Strategy
    from distcore.interfaces.target import Target
    from distcore.plan.resolved import Plan

hookspec = pluggy.HookspecMarker("distcore")
hookimpl = pluggy.HookimplMarker("distcore")


@hookspec
def distcore_strategies() -> list[type[Strategy]]:
    """Backends."""
    return []


@hookspec
def distcore_parallel_configs() -> list[type[ParallelConfig]]:
    """Backends' rank orders and limits."""
    return []


@hookspec
def distcore_environments() -> list[type[ClusterEnvironment]]:
    """Launchers and clusters to detect."""
    return []


@hookspec
def distcore_formats() -> list[type[Format]]:
    """Other tools' config files."""
    return []


@hookspec
def distcore_targets() -> list[type[Target]]:
    """Clusters to submit to."""
    return []


@hookspec
def distcore_check(plan: Plan) -> list[Finding]:
    """A site's own rules, applied to every plan."""
    return []


@hookspec
def distcore_before_fork() -> list[Finding]:
    """Why ``--preload`` must not fork this process, now that the modules are imported."""
    return []


@hookspec
def distcore_after_fork() -> None:
    """In a preloaded rank, with its variables set: renew what a framework fixed when it was imported."""


Kind = Literal["strategies", "parallel_configs", "environments", "formats", "targets"]


class Plugins(Protocol):
    """The registry, as the layers below it see it."""

    def classes(self, kind: Kind) -> list[Any]:
        """Every class of that kind from the plugins that work."""

    def find(self, kind: Kind, name: str) -> Any | None:
        """The class with that name. Raises PluginError where it is claimed twice, or its plugin is broken."""

    def call(self, hook: str, **arguments: Any) -> list[Finding]:
        """Run a hook that gives findings. One that raises gives an error finding."""

    def is_installed(self, plugin: str) -> bool:
        """Whether that plugin is there and not disabled, working or not."""

    def failures(self) -> dict[str, str]:
        """The error of each broken plugin."""
