"""The three functions that scripts call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence

from distcore.cluster.environment import ClusterEnvironment
from distcore.config.job import Config
from distcore.errors import ConfigError, DistcoreWarning, PluginError
from distcore.findings import Finding
from distcore.interfaces.registry import get_registry
from distcore.interfaces.strategy import Strategy
from distcore.resolve.detect import detect
from distcore.resolve.planning import Resolution, prepare, resolve
from distcore.resolve.read import ConfigLike, job_config, read
from distcore.resolve.syntax.document import Document


def get_environment(name: str | None = None, environ: Mapping[str, str] | None = None) -> ClusterEnvironment:
    """Find out where this process runs: its launcher or cluster, its rank and the job's size.

    Args:
        name: The environment to use, such as ``slurm``. By default it is detected.
        environ: The variables to read, in place of ``os.environ``.
    """
    detection = detect(get_registry(), os.environ if environ is None else environ, name)
    for message in detection.warnings:
        warnings.warn(message, DistcoreWarning, stacklevel=2)
    return detection.environment


def get_strategy(
    backend: str | type[Strategy] | None = None,
    config: ConfigLike | None = None,
    *,
    environment: ClusterEnvironment | None = None,
) -> Strategy:
    """Check ``config`` against the launched job, and return its backend's Strategy. No framework is imported yet.

    Args:
        backend: A backend's name or its class; by default, the config's. Type checkers know the result's class if you
            pass the class, or the name of one of distcore's own backends.
        config: A Config, a mapping or a path; by default, the job's config from ``DISTCORE_CONFIG``.
        environment: Where this process runs; by default, what ``get_environment`` finds.

    Raises:
        ConfigError: With every finding, if one is an error. Warnings are issued on the main rank.
    """
    if isinstance(backend, type):
        backend = _registered_name(backend)
    environment = environment or get_environment()
    launched = environment if environment.creates_processes_externally else None
    result = examine(job_config() if config is None else [config], {"backend": backend} if backend else {}, launched)
    if result.backend is None and result.config.backend is not None:
        get_registry().find("strategies", result.config.backend)  # a broken plugin raises its own error
    plan = result.require_plan()
    if result.backend is None:
        installed = ", ".join(sorted(cls.name for cls in get_registry().classes("strategies"))) or "none"
        hint = f"pass backend=, or set backend in the config (installed: {installed})"
        raise ConfigError.of("backend", "no backend is named", hint, code="no-backend")
    launcher_has_warned = environment.name == "distcore" and config is None and backend is None
    if environment.global_rank == 0 and not launcher_has_warned:
        for finding in plan.warnings:
            warnings.warn(str(finding), DistcoreWarning, stacklevel=2)
    return result.backend(plan, environment)


def _registered_name(backend: type[Strategy]) -> str:
    if backend not in get_registry().classes("strategies"):
        hint = "return it from a plugin's distcore_strategies hook; see: distcore plugins"
        raise PluginError(f"{backend.__name__} is not an installed backend; {hint}")
    return backend.name


def check(config: ConfigLike | None, backend: str | None = None) -> list[Finding]:
    """Return every finding about the job that ``config`` describes. It looks at neither this machine nor its variables.

    Args:
        config: A Config, a mapping or a path. None stands for the defaults.
        backend: A backend's name, which overrides the config's.
    """
    return examine([] if config is None else [config], {"backend": backend} if backend else {}).findings


def examine(
    inputs: Sequence[ConfigLike | Document],
    flags: Mapping[str, object],
    launched: ClusterEnvironment | None = None,
    target: str | None = None,
) -> Resolution:
    """Read and resolve a config, and add its file and line to each finding. Problems are returned, never raised."""
    plugins = get_registry()
    try:
        source = read(plugins, inputs, flags)
        result = resolve(plugins, prepare(plugins, source.config, source.findings, target), launched)
    except ConfigError as error:
        return Resolution(Config(), error.findings)
    except PluginError as error:
        return Resolution(Config(), [Finding.error("plugin-failed", "", str(error), "see: distcore plugins")])
    result.findings = source.located(result.findings)
    return result
