"""Rewrite the parts of the docs that are generated from the code. ``./nox -s reference`` runs it.

A page asks for a part with a line such as ``<!-- options: slurm -->``. The part is written below that line, up to
``<!-- end of generated text -->``.
"""

from __future__ import annotations

import ast
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import distcore
import distcore.testing
from distcore.cli import main
from distcore.config.section import Key, Section
from distcore.interfaces import hookspecs
from distcore.interfaces.registry import get_registry
from distcore.training.losses import Losses

END = "<!-- end of generated text -->"
#: Classes that are not exported, but that users get from one that is.
REACHABLE = {"Losses": Losses}
#: What users call, in the order in which they meet it. The core's other exports are for plugin authors.
FOR_USERS = (
    *("get_strategy", "Strategy", "Engine", "Step", "Metrics"),
    *("Plan", "Layout", "check", "Finding", "Config", "ParallelConfig", "BatchConfig", "Resources"),
    *("submit", "find_job", "SubmittedJob", "JobStatus", "get_environment", "ClusterEnvironment"),
    *("DistcoreError", "ConfigError", "DetectionError", "LaunchError", "PluginError", "SubmitError", "DistcoreWarning"),
)
#: Plugins subclass these too. Each has the members that scripts use, and the others go on the plugins' page.
MEMBERS_FOR_USERS = {
    "Strategy": (
        *("plan", "environment", "engine", "native", "describe", "setup", "teardown", "is_set_up"),
        *("is_main", "is_worker", "is_distributed", "data_rank", "barrier", "all_gather", "broadcast", "all_reduce"),
        *("should_stop", "stop_polling", "heartbeat", "activity"),
    ),
    "ClusterEnvironment": (
        *("name", "creates_processes_externally", "global_rank", "world_size", "local_rank", "local_world_size"),
        *("node_rank", "num_nodes", "main_address", "main_port", "role", "role_rank", "job_id", "restart_count"),
    ),
    "ParallelConfig": ("keys", "tensor_parallel", "pipeline_parallel", "optimizer_shard"),
}
#: What plugins subclass comes before the helpers, which follow in alphabetical order.
FOR_PLUGINS_FIRST = (
    *MEMBERS_FOR_USERS,
    *("Backend", "Losses", "MicroBatch", "Options", "Process", "Rehearsal", "Variables", "Node"),
    *("Target", "Job", "Rendered", "JobReference", "Snapshot", "Format", "Translation"),
)
JSON_TYPES = {"string": "text", "boolean": "true or false", "object": "mapping", "array": "list"}


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(one_line(cell).replace("|", "\\|") for cell in row) + " |" for row in lines)


def one_line(text: str) -> str:
    return " ".join(text.replace("``", "`").split())


# Config keys and commands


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
    schema = model.model_json_schema()
    return table(["Key", "Type", "Default", "Meaning"], option_rows(name, schema, schema.get("$defs", {})))


def option_rows(prefix: str, model: dict[str, Any], models: dict[str, Any]) -> Iterator[list[str]]:
    for name, field in model["properties"].items():
        default = field.get("default", [] if field.get("type") == "array" else {})
        shown = "required" if name in model.get("required", ()) else f"`{json.dumps(default)}`"
        inner = [models[reference] for reference in re.findall(r'#/\$defs/(\w+)"', json.dumps(field))]
        yield [f"`{prefix}.{name}`", type_in_words(field), shown, field.get("description", "")]
        if inner and "properties" in inner[0]:
            brackets = "[]" if type_in_words(field).startswith("list") else ""
            yield from option_rows(f"{prefix}.{name}{brackets}", inner[0], models)


def type_in_words(schema: dict[str, Any]) -> str:
    if isinstance(schema.get("type"), list):
        schema = {"anyOf": [{"type": kind} for kind in schema["type"]]}
    if "anyOf" in schema:
        choices = [type_in_words(choice) for choice in schema["anyOf"] if choice != {"type": "null"}]
        return " or ".join(dict.fromkeys(choices))
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    if schema.get("format") == "password":
        return "secret text"
    if "$ref" in schema:
        return "mapping"
    kind = JSON_TYPES.get(schema.get("type", ""), schema.get("type", "anything"))
    inner = schema.get("items") or schema.get("additionalProperties")
    return f"{kind} of {type_in_words(inner)}" if isinstance(inner, dict) and inner else kind


def command(name: str) -> str:
    context = click.Context(main, info_name="distcore", terminal_width=110, max_content_width=110)
    found = main.get_command(context, name)
    return "\n\n".join(help_blocks(click.Context(found, context, name)))


def help_blocks(context: click.Context) -> Iterator[str]:
    """A command's help, or for a group that of each of its commands."""
    if isinstance(context.command, click.Group):
        for name, inner in context.command.commands.items():
            yield from help_blocks(click.Context(inner, context, name))
    else:
        yield f"```text\n{context.get_help()}\n```"


# The Python API. It is read from the source, which has the annotations as written and the fields' `#:` comments.


def parse(value: Any) -> tuple[Any, list[str]]:
    source = textwrap.dedent(inspect.getsource(value))
    return ast.parse(source).body[0], source.splitlines()


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(: [^,]+)?(, /)?(, |$)", "", ast.unparse(function.args))
    arguments = re.sub(r"(: [^=]+)=", r"\1 = ", arguments)
    returns = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    return f"{name}({arguments}){returns}"


def split_sections(docstring: str) -> tuple[str, list[str]]:
    """A docstring's prose, and a list item for each entry of its ``Args:``, ``Returns:`` and such sections."""
    section = re.compile(r"^(Args|Returns|Yields|Raises):\n((?:(?: +.*)?(?:\n|\Z))+)", re.MULTILINE)
    entries = []
    for title, body in section.findall(docstring):
        if title in ("Returns", "Yields"):
            entries.append(f"- {title}: {one_line(body)}")
            continue
        lead = "Raises " if title == "Raises" else ""
        for entry in re.split(r"\n(?=\S)", textwrap.dedent(body).strip()):
            name, _, meaning = entry.partition(":")
            entries.append(f"- {lead}`{name}`: {one_line(meaning)}")
    return section.sub("", docstring).strip(), entries


def item(declaration: str, marks: Iterable[str], meaning: str) -> str:
    text = f"- `{declaration}`" + (f" (*{', '.join(marks)}*)" if marks else "")
    prose, entries = split_sections(meaning)
    if prose:
        text += f": {one_line(prose)}"
    return "\n    ".join([text, *entries])


def comment_above(node: ast.stmt, lines: list[str]) -> str:
    found = re.search(r"(^ *#: .*\n)*\Z", "".join(f"{line}\n" for line in lines[: node.lineno - 1]), re.MULTILINE)
    return re.sub(r" *#: ", "", found[0]) if found else ""


def method_item(cls: type, node: ast.FunctionDef) -> str:
    decorators = {ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list}
    words = {"classmethod": "class method", "staticmethod": "static method", "abstractmethod": "abstract"}
    marks = [word for decorator, word in words.items() if decorator in decorators]
    meaning = inspect.getdoc(getattr(cls, node.name)) or ""
    if decorators & {"property", "cached_property"}:
        return item(f"{node.name}: {ast.unparse(node.returns)}", ["property", *marks], meaning)
    return item(signature(node.name, node), marks, meaning)


def attribute_item(name: str, node: ast.Assign | ast.AnnAssign, lines: list[str]) -> str:
    annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
    declaration = name + re.sub(r"^: ClassVar\[(.*)\]$", r": \1", f": {annotation}" if annotation else "")
    if node.value and not isinstance(node.value, ast.Call | ast.Name):
        declaration += f" = {ast.unparse(node.value)}"
    marks = ["class attribute"] if annotation.startswith("ClassVar") else []
    return item(declaration, marks, comment_above(node, lines))


def instance_attribute_item(name: str, node: Any, init: ast.FunctionDef, lines: list[str]) -> str:
    """Its type is its annotation, or that of the parameter or the constant that it is set to."""
    parameters = {
        argument.arg: ast.unparse(argument.annotation)
        for argument in init.args.args + init.args.kwonlyargs
        if argument.annotation
    }
    if isinstance(node, ast.AnnAssign):
        kind = ast.unparse(node.annotation)
    elif isinstance(node.value, ast.Constant):
        kind = type(node.value.value).__name__
    else:
        kind = parameters.get(ast.unparse(node.value))
    return item(f"{name}: {kind}" if kind else name, [], comment_above(node, lines))


def members(cls: type) -> dict[str, str]:
    """A list item for each public member that ``cls`` itself defines."""
    definition, lines = parse(cls)
    items = {}
    keys = [name for name, value in vars(cls).items() if isinstance(value, Key)]
    if keys:
        items["keys"] = "- [Its keys](config.md#keys), as attributes: " + ", ".join(f"`{key}`" for key in keys)
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for statement in node.body:
                found = re.match(r"self\.(\w+)(:| =)", ast.unparse(statement))
                if found:
                    items.setdefault(found[1], instance_attribute_item(found[1], statement, node, lines))
        elif isinstance(node, ast.FunctionDef) and ".setter" not in "".join(map(ast.unparse, node.decorator_list)):
            items[node.name] = method_item(cls, node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            if name not in keys:
                items[name] = attribute_item(name, node, lines)
    return {name: text for name, text in items.items() if not name.startswith(("_", "model_config", "test_"))}


def all_members(cls: type) -> dict[str, str]:
    """The members of ``cls`` and of its bases, except those of a base that is described elsewhere."""
    items: dict[str, str] = {}
    for owner in cls.__mro__:
        is_described_elsewhere = owner.__name__ in distcore.__all__ or (owner is Section and cls is not distcore.Config)
        if owner is cls or (owner.__module__.startswith("distcore") and not is_described_elsewhere):
            items |= {name: text for name, text in members(owner).items() if name not in items}
    return items


def describe(name: str, value: Any, *, for_users: bool) -> list[str]:
    """The paragraphs of one function's or class's section."""
    prose, entries = split_sections(inspect.getdoc(value).replace("``", "`"))
    definition = parse(value)[0]
    if inspect.isfunction(value):
        return [f"## {name}", f"`{signature(name, definition)}`", prose, "\n".join(entries)]

    items = all_members(value)
    if name in MEMBERS_FOR_USERS:
        if for_users:
            items = {member: items[member] for member in MEMBERS_FOR_USERS[name]}
        else:
            items = {member: text for member, text in items.items() if member not in MEMBERS_FOR_USERS[name]}
            prose = f"These are for subclasses. The [Python API](api.md#{name.lower()}) has the other members."
    if for_users:
        items = {member: text.replace(" (*abstract*)", "") for member, text in items.items()}
    if value is distcore.Workers:  # these are Strategy's own members
        items = {"names": ", ".join(f"`{member}`" for member in items)}
    call = ""
    for node in definition.body:
        # Scripts are given their objects, and never construct one.
        if getattr(node, "name", "") == "__init__" and not for_users:
            call = f"`{signature(name, node)}`"
            entries += split_sections(ast.get_docstring(node) or "")[1]
    return [f"## {name}", call, prose, "\n".join(entries), "\n".join(items.values())]


def api(audience: str) -> str:
    """The reference for ``scripts``, for ``plugins``, or for ``testing`` a plugin."""
    module = distcore.testing if audience == "testing" else distcore
    values = {name: getattr(module, name) for name in module.__all__}
    names = [name for name, value in values.items() if inspect.isfunction(value) or inspect.isclass(value)]
    if audience == "scripts":
        names = list(FOR_USERS)
    elif audience == "plugins":
        values |= REACHABLE
        helpers = set(names) - {*FOR_USERS, *FOR_PLUGINS_FIRST}
        names = [*FOR_PLUGINS_FIRST, *sorted(helpers, key=str.lower)]
    paragraphs = [text for name in names for text in describe(name, values[name], for_users=audience == "scripts")]
    return "\n\n".join(filter(None, paragraphs))


def hooks() -> str:
    found = {name: function for name, function in vars(hookspecs).items() if name.startswith("distcore_")}
    return "\n".join(item(signature(name, parse(hook)[0]), [], inspect.getdoc(hook)) for name, hook in found.items())


GENERATORS: dict[str, Callable[[str], str]] = {
    "options": options,
    "command": command,
    "keys": lambda _: table(["Key", "Type", "Default", "Meaning"], core_keys(distcore.Config())),
    "api": api,
    "hooks": lambda _: hooks(),
}


def refreshed(page: str) -> str:
    """The page's text with each generated part up to date."""
    request = rf"^(<!-- ({'|'.join(GENERATORS)}): (\S+) -->)$(?:\n(?:(?!<!-- ).*\n)*{END}$)?"
    return re.sub(request, lambda m: f"{m[1]}\n\n{GENERATORS[m[2]](m[3])}\n\n{END}", page, flags=re.MULTILINE)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or Path(__file__).parent.rglob("*.md")):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
