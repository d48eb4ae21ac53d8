"""distcore new-plugin"""

from __future__ import annotations

import re
from importlib.resources import files
from pathlib import Path
from string import Template

import click

from distcore.config.job import Config
from distcore.errors import PluginError
from distcore.interfaces.first_party import first_party
from distcore.interfaces.registry import VERSION, get_registry


@click.command("new-plugin")
@click.argument("name")
@click.option(
    "--kind", type=click.Choice(["backend", "environment", "target"]), required=True, help="What the plugin provides."
)
def command(name: str, kind: str) -> None:
    """Write a working plugin, with its contract tests, into ./distcore-NAME."""
    name = name.removeprefix("distcore-")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise click.BadParameter("use lower-case letters, digits and dashes, starting with a letter", param_hint="NAME")
    if name in {*first_party(), *Config._keys, *(cls.name for cls in get_registry().classes("environments"))}:
        raise PluginError(f"the name {name!r} is taken; choose another")
    root = Path(f"distcore-{name}")
    identifier = name.replace("-", "_")
    if root.exists():
        raise PluginError(f"{root} exists already; remove it, or choose another name")
    major, minor = map(int, VERSION.split(".")[:2])
    values = {
        "name": name,
        "kind": kind,
        "package": f"distcore_{identifier}",
        "Title": identifier.title().replace("_", ""),
        "PREFIX": identifier.upper(),
        "bounds": f">={major}.{minor},<{major}.{minor + 1}",
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"distcore_{identifier}/__init__.py": f"{kind}.py",
        f"tests/test_{identifier}.py": f"test_{kind}.py",
    }
    try:
        for path, template in templates.items():
            text = (files("distcore.cli") / "templates" / f"{template}.in").read_text(encoding="utf-8")
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(Template(text).substitute(values), encoding="utf-8")
        (root / values["package"] / "py.typed").touch()
    except OSError as error:
        raise PluginError(f"cannot write {root}: {error.strerror}") from None
    click.echo(f"wrote {root}; next:\n  pip install pytest --editable ./{root}\n  pytest {root}")
