"""MkDocs hook: replaces each ``<!-- kind: name -->`` line with a reference that is generated from the code."""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import click

import distcore
from distcore.cli import main
from distcore.config.section import Section
from distcore.interfaces import hookspecs
from distcore.interfaces.registry import get_registry


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    """Every bar in a cell is inside backticks, where Markdown needs no escape for it."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in lines)


def core_keys(section: Section) -> Iterator[list[str]]:
    for key in section._keys.values():
        if isinstance(key.default, Section):
            yield from core_keys(key.default)
        else:
            name = f"`{section._prefix}{key.name}`" + (f", or `{key.alias}`" if key.alias else "")
            yield [name, key.kind.expected, f"`{json.dumps(key.default).strip(chr(34))}`", key.doc]


def options(name: str) -> str:
    model = (get_registry().find("strategies", name) or get_registry().find("targets", name)).Options
    if model is None:
        return "It has no options."
    rows = []
    for key, field in model.model_fields.items():
        default = "required" if field.is_required() else field.get_default(call_default_factory=True)
        text = default.model_dump_json() if hasattr(default, "model_dump") else json.dumps(default, default=str)
        rows.append([f"`{name}.{field.alias or key}`", f"`{text}`", field.description or ""])
    return table(["Key", "Default", "Meaning"], rows)


def command(name: str) -> str:
    context = click.Context(main, info_name="distcore", terminal_width=110, max_content_width=110)
    found = main.get_command(context, name)
    return f"```text\n{found.get_help(click.Context(found, context, name))}\n```"


def signature(name: str, function: Any) -> str:
    text = re.sub(r"(: |-> )'([^']+)'", r"\1\2", str(inspect.signature(function)))
    return name + re.sub(r"\((self|cls)(: \w+)?(, )?", "(", text)


def describe(name: str) -> Iterator[str]:
    value = getattr(distcore, name)
    if inspect.isfunction(value):
        yield f"### {name}\n\n`{signature(name, value)}`\n\n{inspect.getdoc(value)}"
    elif inspect.isclass(value):
        yield f"### {name}\n\n{inspect.getdoc(value)}"
        if dataclasses.is_dataclass(value):
            yield "Fields: " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(value)) + "."
        rows = []
        for member in (member for member in vars(value) if not member.startswith(("_", "model_"))):
            found = getattr(value, member)
            if inspect.isroutine(found) or hasattr(found, "__get__"):
                is_call = inspect.isfunction(found) or inspect.ismethod(found)
                rows.append([f"`{signature(member, found) if is_call else member}`", inspect.getdoc(found) or ""])
        if rows:
            yield table(["Member", "Meaning"], rows)


def hooks() -> str:
    found = {name: function for name, function in vars(hookspecs).items() if name.startswith("distcore_")}
    return table(["Hook", "Gives"], ([f"`{signature(name, each)}`", each.__doc__] for name, each in found.items()))


GENERATORS = {
    "options": options,
    "command": command,
    "keys": lambda _: table(["Key", "Type", "Default", "Meaning"], core_keys(distcore.Config())),
    "api": lambda _: "\n\n".join(part for name in distcore.__all__ for part in describe(name)),
    "hooks": lambda _: hooks(),
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    pattern = rf"^<!-- ({'|'.join(GENERATORS)}): (\S+) -->$"
    return re.sub(pattern, lambda match: GENERATORS[match[1]](match[2]), markdown, flags=re.MULTILINE)
