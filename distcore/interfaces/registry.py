"""Load the plugins from their entry points. A broken plugin is disabled, and the others keep working."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from distcore.errors import PluginError
from distcore.findings import Finding, did_you_mean
from distcore.interfaces import core_plugin, hookspecs
from distcore.interfaces.plugins import Kind

VERSION = "0.2.0"
DISABLE = "DISTCORE_DISABLE_PLUGINS"
#: For each kind, where its base class lives and the attribute that names a subclass.
KINDS: dict[Kind, tuple[str, str, str]] = {
    "strategies": ("distcore.interfaces.strategy", "Strategy", "name"),
    "parallel_configs": ("distcore.config.parallel", "ParallelConfig", "backend"),
    "environments": ("distcore.cluster.environment", "ClusterEnvironment", "name"),
    "formats": ("distcore.interfaces.format", "Format", "name"),
    "targets": ("distcore.interfaces.target", "Target", "name"),
}


@dataclass(eq=False)
class Plugin:
    """One installed plugin: what it provides, or the error that disabled it."""

    name: str
    distribution: str
    version: str
    module: object = None
    error: str | None = None
    provides: dict[Kind, list[Any]] = field(default_factory=dict)


class Registry:
    """The installed plugins. A hook runs when its classes are first needed, so a plugin may import them there."""

    def __init__(self, points: Iterable[EntryPoint]) -> None:
        self._manager = pluggy.PluginManager("distcore")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(core_plugin)
        self.plugins = [Plugin("core", "distcore", VERSION, core_plugin)]
        for point in points:
            self._load(point)

    def _load(self, point: EntryPoint) -> None:
        plugin = Plugin(point.name, distribution=point.module, version="unknown")
        requirements: list[str] = []
        metadata = point.dist and point.dist.metadata
        if metadata:
            plugin.distribution = metadata["Name"]
            plugin.version = metadata["Version"]
            requirements = metadata.get_all("Requires-Dist", [])
        self.plugins.append(plugin)
        try:
            _require_this_core(requirements)
            plugin.module = point.load()
            self._require_known_hooks(plugin.module)
            self._manager.register(plugin.module, f"{plugin.distribution}:{plugin.name}")
        except (Exception, SystemExit) as error:
            self._disable(plugin, "failed to load", error)

    def _require_known_hooks(self, module: object) -> None:
        known = [name for name in vars(hookspecs) if name.startswith("distcore_")]
        for name in dir(module):
            options = self._manager.parse_hookimpl_opts(module, name)
            if options is None:
                if name.startswith("distcore_") and callable(getattr(module, name)):
                    raise PluginError(f"{name} is not marked; put @distcore.hookimpl above it")
                continue
            hook = options.get("specname") or name
            if hook not in known and not options.get("optionalhook"):
                raise PluginError(f"there is no hook {hook}; {did_you_mean(hook, known)}")

    def _disable(self, plugin: Plugin, what: str, error: BaseException) -> None:
        cause = str(error) if isinstance(error, PluginError) else f"{type(error).__name__}: {error}"
        plugin.error = f"the plugin {plugin.name!r} ({plugin.distribution} {plugin.version}) {what}: {cause}"
        if plugin.module is not None and self._manager.is_registered(plugin.module):
            self._manager.unregister(plugin.module)

    def _call_one(self, plugin: Plugin, hook: str, **arguments: object) -> list[Any]:
        """Call one plugin's hook rather than all of them, so that a failure can name its plugin."""
        results: list[Any] = []
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            if implementation.plugin is plugin.module:
                wanted = [arguments[name] for name in implementation.argnames]
                results.extend(implementation.function(*wanted) or ())
        return results

    def provided(self, plugin: Plugin, kind: Kind) -> list[Any]:
        if plugin.error is None and kind not in plugin.provides:
            try:
                plugin.provides[kind] = [
                    _require_subclass(cls, kind) for cls in self._call_one(plugin, f"distcore_{kind}")
                ]
            except (Exception, SystemExit) as error:
                self._disable(plugin, f"failed in distcore_{kind}", error)
        return [] if plugin.error else plugin.provides[kind]

    def classes(self, kind: Kind) -> list[Any]:
        return [cls for plugin in self.plugins for cls in self.provided(plugin, kind)]

    def find(self, kind: Kind, name: str) -> Any | None:
        providers = {
            cls: plugin for plugin in self.plugins for cls in self.provided(plugin, kind) if name_of(cls, kind) == name
        }
        if len(providers) > 1:
            owners = " and ".join(f"{plugin.distribution} (plugin {plugin.name!r})" for plugin in providers.values())
            raise PluginError(f"the name {name!r} is claimed by {owners}; uninstall one, or name it in {DISABLE}")
        if not providers and kind != "parallel_configs" and name in self.failures():
            raise PluginError(self.failures()[name])
        return next(iter(providers), None)

    def call(self, hook: str, **arguments: object) -> list[Finding]:
        findings: list[Finding] = []
        for plugin in self.plugins:
            try:
                given = [] if plugin.error else self._call_one(plugin, hook, **arguments)
                if not all(isinstance(finding, Finding) for finding in given):
                    raise TypeError("it must return a list of distcore.Finding")
                findings += given
            except Exception as error:
                message = f"the plugin {plugin.name!r} failed in {hook}: {type(error).__name__}: {error}"
                findings.append(Finding.error("plugin-failed", "", message, f"repair it, or name it in {DISABLE}"))
        return findings

    def is_installed(self, plugin: str) -> bool:
        return any(installed.name == plugin for installed in self.plugins)

    def failures(self) -> dict[str, str]:
        return {plugin.name: plugin.error for plugin in self.plugins if plugin.error}


def name_of(cls: type, kind: Kind) -> str | None:
    return getattr(cls, KINDS[kind][2], None)


def _require_subclass(cls: object, kind: Kind) -> type:
    module, base, attribute = KINDS[kind]
    if not (isinstance(cls, type) and issubclass(cls, getattr(importlib.import_module(module), base))):
        raise PluginError(f"{cls!r} is not a subclass of distcore.{base}")
    if not isinstance(name_of(cls, kind), str):
        raise PluginError(f"{cls.__name__} does not set {attribute}")
    return cls


def _require_this_core(requirements: Iterable[str]) -> None:
    """Refuse a plugin that needs a newer core than this one. pip only warns about that."""

    def release(version: str) -> list[int]:
        return [*map(int, version.split(".")), 0, 0][:3]

    for bounds in re.findall(r"^distcore(?![\w.-])([^;\n]*)$", "\n".join(requirements), re.MULTILINE):
        for lowest in re.findall(r"(?:>=?|==|~=)\s*([0-9]+(?:\.[0-9]+)*)", bounds):
            if release(lowest) > release(VERSION):
                raise PluginError(f"it needs distcore{bounds.strip()}, and this is {VERSION}; upgrade distcore")


@functools.cache
def _registry_without(disabled: str) -> Registry:
    names = disabled.replace(",", " ").split()
    points = sorted(entry_points(group="distcore"), key=lambda point: point.name)
    return Registry([point for point in points if point.name not in names])


def get_registry() -> Registry:
    return _registry_without(os.environ.get(DISABLE, ""))
