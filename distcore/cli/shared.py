"""The flags and the printing that several commands have in common."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.redact import hide_url_passwords
from distcore.resolve.read import parse_settings

F = TypeVar("F", bound=Callable[..., Any])
_KEYS = {
    "backend": "backend",
    "strategy": "strategy",
    "nodes": "resources.nodes",
    "procs_per_node": "resources.procs_per_node",
    "accelerator": "resources.accelerator",
}


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else.")
config_flags = options(
    click.option("--backend", metavar="NAME", help="The backend's plugin, which trains the model."),
    click.option("--strategy", metavar="PRESET", help="One of the backend's presets."),
    click.option("--nodes", "--nnodes", "nodes", metavar="N", help="Machines in the job."),
    click.option(
        "-n",
        "--procs-per-node",
        "--nproc-per-node",
        "procs_per_node",
        metavar="N",
        help="Workers on each machine; auto, gpu or cpu: one for each such device.",
    ),
    click.option("--accelerator", metavar="KIND", help="auto, cpu, gpu, npu or xpu."),
    click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Set any dotted config key."),
)
job_arguments = options(
    click.option("-c", "--config", "files", metavar="FILE", multiple=True, help="A config file; later ones win."),
    click.argument("script"),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]..."),
)


def require_script_file(script: str) -> None:
    if not os.path.isfile(script):
        raise ConfigError.of("", f"there is no file {script}", "check the path", code="script-failed")


def config_from_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys that the config flags set. ``-n gpu`` and the like unset the count, which each node works out."""
    named = {key: flags[name] for name, key in _KEYS.items() if flags[name] is not None}
    if devices_wanted(flags):
        named["resources.procs_per_node"] = None
    settings = {key: value for key, value in parse_settings(flags["settings"]).items() if key not in named}
    return settings | named


def devices_wanted(flags: dict[str, Any]) -> str | None:
    return flags["procs_per_node"] if flags["procs_per_node"] in ("auto", "cpu", "gpu", "npu", "xpu") else None


def echo(text: str, err: bool = False) -> None:
    """Print text that may quote a user's file, and so hold a lone surrogate or a URL with a password."""
    text = hide_url_passwords(text).encode(errors="backslashreplace").decode()
    click.echo(text, err=err)


def print_findings(findings: Iterable[Finding], err: bool = True) -> None:
    for finding in findings:
        colour = "red" if finding.severity == "error" else "yellow"
        text = str(finding).replace("\x1b", "\\x1b")
        echo(text.replace(f"{finding.severity}:", click.style(f"{finding.severity}:", fg=colour, bold=True), 1), err)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(rows: Iterable[Iterable[object]], indent: int = 0) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        echo(" " * indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
