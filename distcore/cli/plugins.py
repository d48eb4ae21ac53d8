"""distcore plugins"""

from __future__ import annotations

import contextlib
import sys
from importlib.util import find_spec
from typing import Any

import click

from distcore.cli.shared import echo, json_flag, print_json, print_table
from distcore.errors import PluginError
from distcore.interfaces.first_party import install_hint, missing_plugins
from distcore.interfaces.registry import KINDS, Plugin, Registry, get_registry, name_of


@click.command("plugins")
@json_flag
def command(as_json: bool) -> None:
    """List the installed plugins: what each provides, whether its framework is installed, and its error."""
    with contextlib.redirect_stdout(sys.stderr):
        registry = get_registry()
        for kind in KINDS:
            registry.classes(kind)
        entries = [_entry(registry, plugin) for plugin in registry.plugins[1:]]
    if as_json:
        return print_json({"plugins": entries})
    states = {None: "", True: "installed", False: "not installed"}
    rows = [
        (
            entry["name"],
            entry["version"],
            states[entry["framework_installed"]],
            "; ".join(f"{kind}: {', '.join(names)}" for kind, names in entry["provides"].items()) or "-",
        )
        for entry in entries
    ]
    if rows:
        print_table([("plugin", "version", "framework", "provides"), *rows])
    else:
        echo("no plugin is installed")
    for entry in entries:
        if entry["error"]:
            echo(f"{click.style('error:', fg='red', bold=True)} {entry['error']}")
    missing = list(missing_plugins(registry, ""))
    if missing:
        echo(f"\nnot installed: {', '.join(missing)}\n  for example, {install_hint(missing[0])}")


def _entry(registry: Registry, plugin: Plugin) -> dict[str, Any]:
    provides = {kind: [name_of(cls, kind) for cls in registry.provided(plugin, kind)] for kind in KINDS}
    error = plugin.error
    try:
        for kind, names in provides.items():
            for name in names:
                registry.find(kind, str(name))
    except PluginError as clash:
        error = str(clash)
    frameworks = [module for cls in registry.provided(plugin, "strategies") for module in cls.frameworks]
    is_installed = any(find_spec(module.partition(".")[0]) for module in frameworks)
    return {
        "name": plugin.name,
        "distribution": plugin.distribution,
        "version": plugin.version,
        "provides": {kind: names for kind, names in provides.items() if names},
        "framework_installed": is_installed if frameworks else None,
        "error": error,
    }
