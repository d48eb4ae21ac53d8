"""Resolve a Config to a Plan, and collect every finding on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from distcore.cluster.builtin import Local
from distcore.cluster.environment import ClusterEnvironment
from distcore.config.batch import solve_batch
from distcore.config.job import Config
from distcore.config.parallel import ParallelConfig
from distcore.errors import ConfigError, DistcoreError, PluginError
from distcore.findings import Finding, errors_in
from distcore.interfaces.first_party import not_found_hint
from distcore.interfaces.plugins import Plugins
from distcore.interfaces.strategy import Strategy
from distcore.plan.resolved import Plan
from distcore.plan.sizing import fit_degrees, slow_layouts
from distcore.resolve.plugin_sections import validate_sections
from distcore.resolve.presets import apply_preset, refuse_unless_supported, unsupported_settings
from distcore.resolve.world import find_world

_SIZE_SECTIONS = ("parallel", "batch", "resources")


@dataclass
class Resolution:
    """The result of resolving a config. ``plan`` is None if the world size or the degrees could not be worked out."""

    config: Config
    findings: list[Finding]
    backend: type[Strategy] | None = None
    sections: Mapping[str, Any] = field(default_factory=dict)
    plan: Plan | None = None

    def require_plan(self) -> Plan:
        if self.plan is None or errors_in(self.findings):
            raise ConfigError(self.findings)
        return replace(self.plan, warnings=tuple(self.findings))

    @contextmanager
    def guarding(self, what: str) -> Iterator[None]:
        """Run a plugin's code, and turn any exception that it raises into a finding."""
        try:
            yield
        except ConfigError as error:
            self.findings += error.findings
        except Exception as error:
            cause = str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"
            hint = "report this to the plugin's author"
            self.findings.append(Finding.error("plugin-failed", "", f"{what} failed: {cause}", hint))


def prepare(
    plugins: Plugins, config: Config, findings: Iterable[Finding] = (), target: str | None = None
) -> Resolution:
    """Do the checks that do not depend on the world size. A lone backend's section implies that backend."""
    if config.backend is None:
        named = {name for name, values in config.sections.items() if values}
        owners = {cls.name for cls in plugins.classes("strategies")} & named if named else set()
        config = config.replace(backend=owners.pop()) if len(owners) == 1 and not config._conflicts() else config
    result = Resolution(config, list(findings))
    if config.backend is not None:
        result.backend = _find_backend(plugins, config.backend, result.findings)
    elif config.strategy is not None:
        message = f"the preset {config.strategy!r} is not checked, since no backend is named"
        result.findings.append(Finding.warning("no-backend", "strategy", message, "set backend, or pass --backend"))
    if result.backend is not None:
        if config.strategy is not None:
            result.config, problems = apply_preset(result.backend, config, config.strategy)
            result.findings += problems
        result.findings += unsupported_settings(result.backend, result.config, config)
    result.sections, problems = validate_sections(plugins, result.config, result.backend, target)
    result.findings += [*result.config._conflicts(), *problems]
    return result


def resolve(plugins: Plugins, prepared: Resolution, launched: ClusterEnvironment | None = None) -> Resolution:
    """Fit a prepared config to the ``launched`` world, or to the one that it describes."""
    result = replace(prepared, findings=list(prepared.findings))
    config = result.config
    backend = result.backend
    errors = [finding for finding in errors_in(result.findings) if finding.code != "unknown-key"]
    # Arithmetic on a value that could not be read would report the same mistake again, in a misleading form.
    if config._conflicts() or any(f.code == "invalid-value" and f.key.startswith(_SIZE_SECTIONS) for f in errors):
        return result
    try:
        parallel_class = (backend and plugins.find("parallel_configs", backend.name)) or ParallelConfig
        world, source, resources = find_world(config, launched)
        parallel, layout = fit_degrees(parallel_class, config.parallel, world, source)
    except ConfigError as error:
        result.findings += error.findings
        return result
    batch, problems = solve_batch(config.batch, parallel.micro_batch_num, layout.size("data"))
    plan = result.plan = Plan(
        config=config,
        backend=config.backend,
        strategy=config.strategy,
        world_size=world,
        world_source=source,
        parallel=parallel,
        batch=batch,
        resources=resources,
        layout=layout,
        sections=result.sections,
    )
    result.findings += [*problems, *slow_layouts(plan)]
    with result.guarding(f"{parallel_class.__name__}.check"):
        result.findings += parallel.check(world) or ()
    if backend and backend.name in result.sections and not any(error.key == "strategy" for error in errors):
        with result.guarding(f"the backend {backend.name!r}"):
            plan = result.plan = replace(plan, strategy=plan.strategy or backend.choose_preset(plan))
            result.findings += _check_backend(backend, plan)
    for name in result.sections:
        if name == config.backend:
            continue
        target = plugins.find("targets", name)
        if target:
            with result.guarding(f"the target {name!r}"):
                result.findings += target(result.sections[name]).check(plan) or ()
    result.findings += plugins.call("distcore_check", plan=plan)
    return result


def check_script(
    plugins: Plugins, plan: Plan, script: str, arguments: Sequence[str], overrides: Mapping[str, object]
) -> list[Finding]:
    """Ask the plugins what is wrong with running a script under a plan. ``overrides`` are the keys set by flags."""
    flag_keys = {key.partition(".")[0] for key in overrides}
    return plugins.call("distcore_check_script", plan=plan, script=script, arguments=arguments, flag_keys=flag_keys)


def _check_backend(backend: type[Strategy], plan: Plan) -> Iterator[Finding]:
    if (plan.batch.accumulation or 1) > 1 and not plan.is_set("batch.accumulation"):
        value = f"{plan.batch.accumulation}, which the batch sizes imply"
        yield from refuse_unless_supported(backend, "batch.accumulation", value)
    yield from backend(plan, Local.detect({})).check(plan) or ()


def _find_backend(plugins: Plugins, name: str, findings: list[Finding]) -> type[Strategy] | None:
    try:
        backend: type[Strategy] | None = plugins.find("strategies", name)
    except PluginError as error:
        findings.append(Finding.error("plugin-failed", "backend", str(error), "see: distcore plugins"))
        return None
    if backend is None:
        hint = "; ".join([not_found_hint(plugins, "strategies", name), *plugins.failures().values()])
        findings.append(Finding.error("unknown-backend", "backend", f"no plugin provides the backend {name!r}", hint))
    return backend
