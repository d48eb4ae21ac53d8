"""The ``distcore`` program. A command's module is imported only when it runs."""

from __future__ import annotations

import gc
import importlib
import os
import sys

import click

from distcore.errors import ConfigError, DistcoreError
from distcore.interfaces.registry import VERSION

_COMMANDS = (
    "run",
    "check",
    "rehearse",
    "verify",
    "submit",
    "jobs",
    "logs",
    "cancel",
    "checkpoint",
    "env",
    "plugins",
    "schema",
    "new-plugin",
)


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            from distcore.cli.shared import print_findings

            print_findings(error.findings)
        except DistcoreError as error:
            click.echo(f"distcore: error: {error}", err=True)
        except KeyboardInterrupt:
            sys.exit(130)
        sys.exit(1)


# Like torchrun's, each flag may be spelt with dashes or underscores.
@click.group(
    cls=_Program,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(VERSION, prog_name="distcore")
def main() -> None:
    """Check, launch and submit distributed training jobs."""


def program() -> None:
    """Run ``main`` as the whole process. Garbage collection is postponed, which shortens start-up."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # it was closed, so the next file to be opened would get its descriptor
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))
    pid = os.getpid()
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    os.register_at_fork(after_in_child=lambda: gc.set_threshold(*thresholds))
    try:
        main(prog_name="distcore")
    finally:
        if os.getpid() == pid:  # a rank forked by --preload also exits through here, and needs its finalisers to run
            gc.freeze()
