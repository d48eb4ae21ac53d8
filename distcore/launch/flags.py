"""The flags of ``distcore run`` that ``submit`` passes on to every node."""

from __future__ import annotations

import click

from distcore.config.values import as_number
from distcore.supervision.rank import DEFAULT_JOIN_TIMEOUT


def seconds(text: str | float) -> float:
    value = as_number(text)
    if not 0 <= value <= 1e7:
        raise ValueError(f"expected from 0 to 10,000,000 seconds, got {text}")
    return value


def _positive_seconds(text: str | float) -> float:
    value = seconds(text)
    if not value:
        raise ValueError("expected more than 0 seconds; leave the flag out for no limit")
    return value


LAUNCHER_OPTIONS: list[click.Option] = [
    click.Option(
        ["--grace"],
        type=seconds,
        metavar="S",
        help="Seconds between TERM and KILL; default 10, or what the cluster allows, and longer for a save.",
    ),
    click.Option(
        ["--join-timeout"],
        type=seconds,
        default=DEFAULT_JOIN_TIMEOUT,
        metavar="S",
        help="Seconds to wait for a node or a rank to join; default 600.",
    ),
    click.Option(
        ["--hang-timeout"],
        type=_positive_seconds,
        metavar="S",
        help="After S seconds with no progress, say which rank is stuck, end the job and exit 124.",
    ),
    click.Option(
        ["--max-restarts"],
        type=click.IntRange(0),
        default=0,
        metavar="N",
        help="Start the processes of a failed job again, on every node, up to N times.",
    ),
    click.Option(["--no-prefix"], is_flag=True, help="Do not put the rank in front of each line."),
    click.Option(["--log-dir"], metavar="DIR", help="Also keep each process's output in a file here."),
    click.Option(
        ["--preload"], metavar="MODULE[,MODULE]", multiple=True, help="Import these once, and fork the ranks."
    ),
    click.Option(["--no-python"], is_flag=True, help="SCRIPT is a program of its own."),
    click.Option(["-m", "--module"], is_flag=True, help="SCRIPT is a module's name."),
]
