"""The hooks that a plugin may implement."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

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
    """Return the plugin's backends."""
    return []


@hookspec
def distcore_parallel_configs() -> list[type[ParallelConfig]]:
    """Return the rank order and the limits of each of the plugin's backends."""
    return []


@hookspec
def distcore_environments() -> list[type[ClusterEnvironment]]:
    """Return the launchers and clusters that the plugin detects."""
    return []


@hookspec
def distcore_formats() -> list[type[Format]]:
    """Return the formats of other tools' config files that the plugin reads."""
    return []


@hookspec
def distcore_targets() -> list[type[Target]]:
    """Return the clusters that the plugin submits jobs to."""
    return []


@hookspec
def distcore_check(plan: Plan) -> list[Finding]:
    """Check every plan against a site's own rules."""
    return []


@hookspec
def distcore_check_script(
    plan: Plan, script: str, arguments: Sequence[str], flag_keys: Collection[str]
) -> list[Finding]:
    """Check the file ``script`` against the plan. ``flag_keys`` are the top-level config keys that flags have set."""
    return []


@hookspec
def distcore_before_fork() -> list[Finding]:
    """Return any reasons why ``--preload`` must not fork this process, now that it has imported the modules."""
    return []


@hookspec
def distcore_after_fork() -> None:
    """In each preloaded rank, once its variables are set: refresh what a framework read when it was imported."""
