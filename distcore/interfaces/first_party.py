"""Our own plugins, and the signs that a job needs each one, so that the core can say what to install."""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from distcore.findings import did_you_mean
from distcore.interfaces.plugins import Kind, Plugins


@functools.cache
def first_party() -> dict[str, dict[str, Any]]:
    with open(os.path.join(os.path.dirname(__file__), "first_party.json"), encoding="utf-8") as file:
        plugins: dict[str, dict[str, Any]] = json.load(file)
    return plugins


def missing_plugins(plugins: Plugins, sign: str) -> dict[str, list[str]]:
    """Each first-party plugin that is not installed, with its list ``sign`` from first_party.json."""
    return {name: facts.get(sign, []) for name, facts in first_party().items() if not plugins.is_installed(name)}


def install_command(name: str, extra: str = "") -> str:
    """The pip command for a plugin. It uses paths, so that pip never looks our packages up in an index."""
    needed = [f"./plugins/distcore-{plugin}" for plugin in first_party()[name].get("needs", ())]
    own = f"'./plugins/distcore-{name}[{extra}]'" if extra else f"./plugins/distcore-{name}"
    return " ".join(["pip install .", *needed, own])


def install_hint(name: str) -> str:
    return f"install distcore-{name}; from distcore's checkout: {install_command(name)}"


def not_found_hint(plugins: Plugins, kind: Kind, name: str) -> str:
    """What to do about a name that no plugin provides."""
    installed = sorted({cls.name for cls in plugins.classes(kind)})
    absent = [
        plugin
        for plugin in missing_plugins(plugins, "")
        if kind == "environments" or (first_party()[plugin]["kind"] == "backend") == (kind == "strategies")
    ]
    hint = install_hint(name) if name in absent else did_you_mean(name, {*installed, *absent})
    return f"{hint} (installed: {', '.join(installed) or 'none'})"
