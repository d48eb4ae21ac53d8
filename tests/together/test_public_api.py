"""Programs are written against these names, so each line of public_api.txt must stay true.

Run this file as a script to print the current lines.
"""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import click

import distcore
from distcore.cli import main
from distcore.interfaces import hookspecs
from distcore.interfaces.registry import get_registry

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(path.name for path in ROOT.glob("plugins/*/distcore_*"))


def parameters(name, function):
    """One line for each parameter, so that adding an optional one changes no existing line."""
    yield f"{name}()"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
        if each.name != "self":
            yield f"{name}({place}: {each.name}{'' if each.default is each.empty else '=...'})"


def members(name, value):
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif not inspect.isclass(value):
        yield name
    else:
        yield name
        ours = [cls for cls in reversed(value.__mro__) if cls.__module__.startswith("distcore")]
        for member, found in {name: found for cls in ours for name, found in vars(cls).items()}.items():
            if inspect.isfunction(found) or isinstance(found, classmethod):
                is_public = member == "__init__" or not member.startswith("_")
                yield from parameters(f"{name}.{member}", getattr(value, member)) if is_public else ()
            elif not member.startswith(("_", "model_")):
                yield f"{name}.{member}"


def public_api():
    for package in ("distcore", "distcore.testing", *PACKAGES):
        module = importlib.import_module(package)
        for name in getattr(module, "__all__", ()):
            yield from members(f"{package}.{name}", getattr(module, name))
    for name, function in vars(hookspecs).items():
        yield from parameters(f"hook {name}", function) if name.startswith("distcore_") else ()
    for name in main.list_commands(None):
        options = [each for each in main.get_command(None, name).params if isinstance(each, click.Option)]
        yield from (f"distcore {name} {flag}" for option in options for flag in option.opts)
    for cls in (*get_registry().classes("strategies"), *get_registry().classes("targets")):
        yield from (f"key {cls.name}.{key}" for key in (cls.Options.model_fields if cls.Options else ()))
        yield from (f"preset {cls.name} {preset}" for preset in getattr(cls, "presets", ()))
        if issubclass(cls, distcore.Strategy):
            own = {name for name in dir(cls) if not name.startswith("_")} - set(dir(distcore.Strategy))
            yield from (
                line for name in sorted(own) for line in members(f"backend {cls.name}.{name}", getattr(cls, name))
            )


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned = set(Path(__file__).with_name("public_api.txt").read_text().splitlines())
    current = set(subprocess.check_output([sys.executable, __file__], text=True).splitlines())
    assert pinned - current == set(), "this breaks programs that were written against a release"
    assert current - pinned == set(), "add these to public_api.txt, if they deserve to be kept for ever"


def test_plugins_use_only_public_names():
    for path in ROOT.glob("plugins/*/distcore_*/**/*.py"):
        project = path.relative_to(ROOT / "plugins").parts[0]
        declared = (ROOT / "plugins" / project / "pyproject.toml").read_text()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                module = node.module or ""
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                module = node.value.id
                names = [node.attr]
            else:
                continue
            package = module.partition(".")[0]
            if package in ("distcore", *PACKAGES) and package != project.replace("-", "_"):
                assert f'"{package.replace("_", "-")}>=' in declared, (
                    f"{path} uses {package}, which it does not declare"
                )
                assert module == package, f"{path} reaches into {module}"
                assert set(names) <= set(importlib.import_module(package).__all__), f"{path} uses {module}.{names}"


def test_every_distribution_has_the_cores_version():
    assert {plugin.version for plugin in get_registry().plugins} == {distcore.__version__}
    assert f'version = "{distcore.__version__}"' in (ROOT / "pyproject.toml").read_text()


if __name__ == "__main__":
    # The Engines' modules import their frameworks, whose absence does not change a signature.
    for path in ROOT.glob("plugins/*/distcore_*/**/*.py"):
        for name in re.findall(r"^(?:from|import) ((?:torch|deepspeed)\b[\w.]*)", path.read_text(), re.MULTILINE):
            sys.modules[name] = mock.MagicMock()
    sys.stdout.writelines(f"{line}\n" for line in sorted(set(public_api())))
