"""The names that the docs show, one on a line. Run this file to rewrite tests/together/public_api.txt.

Python names are read from the source, which has the instance attributes and needs no framework.
"""

import ast
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import click

import distcore
from distcore.cli import main
from distcore.config.section import Section
from distcore.interfaces.registry import get_registry

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/together/public_api.txt"
FOLDERS = {"distcore": ROOT / "distcore", **{path.name: path for path in sorted(ROOT.glob("plugins/*/distcore_*/"))}}
#: The API pages show all that these export. Of a plugin's names, only those that some other page shows are public.
IN_THE_REFERENCE = ("distcore", "distcore.testing")
#: Classes that are not exported, but that users get from one that is.
REACHABLE = [("distcore.training.losses", "Losses")]


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.stmt


@functools.cache
def parse(module):
    package, *parts = module.split(".")
    path = FOLDERS[package].joinpath(*parts)
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text(encoding="utf-8"))


def targets(node):
    """What a statement defines or assigns to, such as ``name`` or ``self.name``."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.AnnAssign):
        return [ast.unparse(node.target)]
    if isinstance(node, ast.Assign):
        return [ast.unparse(part) for target in node.targets for part in getattr(target, "elts", [target])]
    return []


def find(module, name):
    """Follow imports to where a name is defined. None if that is outside our packages."""
    if "." in name:
        module, _, name = name.rpartition(".")
    if module.partition(".")[0] not in FOLDERS:
        return None
    for node in parse(module).body:
        if name in targets(node):
            return Definition(module, node)
    imports = [node for node in ast.walk(parse(module)) if isinstance(node, ast.ImportFrom)]
    # The stub's overloads stand in for a function that the module also imports.
    for node in (node for node in imports if node.module != "distcore._backend_types"):
        for alias in node.names:
            if name == (alias.asname or alias.name):
                return find(node.module, alias.name)
    return None


def exports(module):
    definition = find(module, "__all__")
    return ast.literal_eval(definition.node.value) if definition else []


def ancestry(cls):
    """The class, and then its bases that are ours."""
    yield cls
    for expression in cls.node.bases:
        base = find(cls.module, ast.unparse(expression).partition("[")[0])
        if base and isinstance(base.node, ast.ClassDef):
            yield from ancestry(base)


def signature(node):
    """A function's parameters, without the annotations and default values, which may change. Empty for the rest."""
    if not isinstance(node, ast.FunctionDef):
        return ""
    if any(re.search("property|setter", ast.unparse(decorator)) for decorator in node.decorator_list):
        return ""
    arguments = ast.parse(f"def copy({ast.unparse(node.args)}): pass").body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments.defaults = [ast.Constant(...) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(...) for default in arguments.kw_defaults]
    return "(" + re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(arguments)) + ")"


@functools.cache
def members(cls):
    """The signature of each public member that the class itself defines, with the attributes that __init__ sets."""
    found = {name: signature(node) for node in cls.node.body for name in targets(node)}
    for constructor in (node for node in cls.node.body if targets(node) == ["__init__"]):
        for target in (target for node in ast.walk(constructor) for target in targets(node)):
            if re.fullmatch(r"self\.\w+", target):
                found.setdefault(target.removeprefix("self."), "")
    hidden = re.compile(r"_(?!_init__)|test_|model_config")
    return {name: parameters for name, parameters in found.items() if not hidden.match(name)}


def documented_definitions(pages):
    """Each documented export by its dotted name, with a plugin after those that it builds on."""
    backends = {cls.__name__ for cls in get_registry().classes("strategies")}
    plugins = ["distcore_torch", "distcore_torch.huggingface", *list(FOLDERS)[1:]]
    found = {}
    for module in (*IN_THE_REFERENCE, *plugins):
        for name in exports(module):
            # A page's "Engine" is the core's, unless it names the plugin.
            spelling = f"{module}.{name}" if name in exports("distcore") else name
            if module in IN_THE_REFERENCE or name in backends or re.search(rf"\b{spelling}\b", pages):
                found[f"{module}.{name}"] = find(module, name)
    return found | {f"distcore.{name}": find(module, name) for module, name in REACHABLE}


def python_names():
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    pages = "\n".join(path.read_text(encoding="utf-8") for path in paths if not path.name.endswith("api.md"))
    shown_members = set(re.findall(r"[.`](\w+)", pages))
    documented = documented_definitions(pages)
    listed = set()
    for dotted, definition in documented.items():
        yield dotted + signature(definition.node)
        if not isinstance(definition.node, ast.ClassDef):
            continue
        # A member goes under the furthest base that has it with these parameters, so that overrides add no line.
        classes = list(ancestry(definition))[::-1]
        signatures = {name: parameters for cls in classes for name, parameters in members(cls).items()}
        for name, parameters in signatures.items():
            owner = next(cls for cls in classes if members(cls).get(name) == parameters)
            is_shown = dotted.startswith("distcore.") or name in shown_members
            is_listed_elsewhere = (owner, name) in listed or (owner != definition and owner in documented.values())
            if is_shown and not is_listed_elsewhere:
                listed.add((owner, name))
                yield f"{dotted}.{name}{parameters}"


def hooks():
    for node in parse("distcore.interfaces.hookspecs").body:
        if isinstance(node, ast.FunctionDef):
            yield f"hook {node.name}{signature(node)}"


def flags(command, path):
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"flag {path} {flag}" for flag in option.opts + option.secondary_opts)
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield f"command {path} {name}"
            yield from flags(command.get_command(None, name), f"{path} {name}")


def core_keys(section):
    for key in section._keys.values():
        if isinstance(key.default, Section):
            yield from core_keys(key.default)
        else:
            yield from (f"key {section._prefix}{name}" for name in (key.name, key.alias) if name)


def plugin_keys_and_presets():
    for cls in (*get_registry().classes("strategies"), *get_registry().classes("targets")):
        if cls.Options:
            yield from (f"key {cls.name}.{key}" for key in cls.Options.model_fields)
        yield from (f"preset {cls.name} {preset}" for preset in getattr(cls, "presets", ()))


def public_api():
    config = [*core_keys(distcore.Config()), *plugin_keys_and_presets()]
    return sorted({*python_names(), *hooks(), *flags(main, "distcore"), *config})


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()), encoding="utf-8")
