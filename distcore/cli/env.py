"""distcore env"""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import fields

import click

from distcore.cli.shared import echo, json_flag, print_json, print_table
from distcore.cluster.environment import ClusterEnvironment
from distcore.errors import DistcoreError
from distcore.interfaces.registry import get_registry
from distcore.resolve.detect import detect


@click.command("env")
@json_flag
def command(as_json: bool) -> None:
    """Show the environment, where each value came from, and why the others were not chosen."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            detection = detect(get_registry(), os.environ)
    except DistcoreError as error:
        if as_json:
            print_json({"error": str(error)})
        raise
    environment = detection.environment
    names = [field.name for field in fields(ClusterEnvironment) if field.name not in ("sources", "nodes")]
    values = {"name": environment.name} | {name: getattr(environment, name) for name in names}
    for message in detection.warnings:
        echo(f"distcore: warning: {message}", err=True)
    if as_json:
        extras = {"sources": dict(environment.sources), "warnings": detection.warnings, "others": detection.others}
        return print_json(values | extras)
    sources = {name: f"from {variable}" for name, variable in environment.sources.items()}
    print_table((name, "unknown" if value is None else value, sources.get(name, "")) for name, value in values.items())
    echo("\nnot chosen:")
    print_table(detection.others.items(), indent=2)
