"""distcore rehearse"""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import click

from distcore.cli.shared import (
    config_flags,
    config_from_flags,
    devices_wanted,
    echo,
    job_arguments,
    json_flag,
    print_findings,
    print_json,
    print_table,
    require_script_file,
)
from distcore.errors import ConfigError
from distcore.findings import Finding, errors_in
from distcore.rehearsal.job import Job, Outcome
from distcore.rehearsal.suggestions import Suggestion, suggest

_BAR_WIDTH = 40


def _read_size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?)b?|b)\s*", text.lower())
    if not match or not float(match[1]):
        raise click.BadParameter(f"{text!r} is not a size; write a number and a unit, such as 80GiB")
    base: int = 1024 if match[3] else 1000
    power = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}[match[2]]
    return int(float(match[1]) * base**power)


@click.command("rehearse", context_settings={"allow_interspersed_args": False})
@config_flags
@click.option("--device-memory", metavar="SIZE", callback=_read_size, help="Fail unless the job fits, as in 80GiB.")
@json_flag
@job_arguments
def command(
    script: str, arguments: Sequence[str], files: Sequence[str], device_memory: int | None, as_json: bool, **flags: Any
) -> None:
    """Run an Engine script's first steps at full scale with no device, and show each rank's peak memory."""
    job = Job([script, *arguments], files, config_from_flags(flags))
    outcome = None
    suggestions = []
    try:
        devices = devices_wanted(flags)
        if devices:
            message = f"-n {devices} counts this machine's devices, but a rehearsal is for another machine"
            raise ConfigError(Finding.error("invalid-flag", "resources.procs_per_node", message, "pass a number"))
        require_script_file(script)
        outcome = job.rehearse({})
        findings = list(outcome.warnings)
    except ConfigError as error:
        findings = error.findings
    if outcome and not as_json:
        _print_outcome(outcome)
    if outcome and device_memory and outcome.needed_bytes > device_memory:
        suggestions = suggest(job, outcome, device_memory)
        findings.append(_does_not_fit(outcome, device_memory, suggestions))
    elif outcome and device_memory and outcome.fullest.stopped_at:
        findings.append(_rest_not_rehearsed(*outcome.fullest.stopped_at))
    if as_json:
        print_json(_as_json(outcome, device_memory, suggestions, findings))
    else:
        print_findings(findings, err=False)
        print_table(
            ([_size(suggestion.peak_bytes), shlex.join(suggestion.flags)] for suggestion in suggestions), indent=4
        )
        if outcome and device_memory and not errors_in(findings):
            subject = "What was rehearsed" if outcome.fullest.stopped_at else "It"
            echo(f"{subject} fits in {_size(device_memory)}.")
    sys.exit(1 if errors_in(findings) else 0)


def _size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 / 10 else f"{count / 2**20:.2f} MiB"


def _print_outcome(outcome: Outcome) -> None:
    for number, rank in outcome.ranks.items():
        stage = f", stage {rank.plan.layout.coordinates(number)['pipeline']}" if len(outcome.ranks) > 1 else ""
        echo(f"rank {number} of {rank.plan.world_size}{stage}: peak {_size(rank.peak_bytes)}")
        unit = (outcome.fullest.peak_bytes or 1) / _BAR_WIDTH
        print_table(([name, _size(size).rjust(11), "#" * round(size / unit)] for name, size in rank.parts.items()), 2)
    echo(f"With headroom for the allocator, each device needs {_size(outcome.needed_bytes)}.")
    if outcome.fullest.stopped_at:
        file, line = outcome.fullest.stopped_at
        echo(f"The rehearsal stopped at {file}:{line}, after the first steps.")


def _rest_not_rehearsed(file: str, line: int) -> Finding:
    message = "the rest of the script was not rehearsed, so a later Engine, evaluation or longer batch may need more"
    return replace(Finding.warning("rough-estimate", "", message), file=file, line=line)


def _does_not_fit(outcome: Outcome, device_memory: int, suggestions: Sequence[Suggestion]) -> Finding:
    message = (
        f"the job does not fit in {_size(device_memory)}: its peak is {_size(outcome.fullest.peak_bytes)}, "
        f"and the allocator may reserve {outcome.fullest.headroom:g} times that"
    )
    hint = "add one of the suggested sets of flags, each of which has been rehearsed and keeps the global batch"
    if not suggestions:
        hint = (
            "no smaller micro-batch, recomputation or sharding that was tried makes it fit; use more ranks, tensor or "
            "pipeline parallel, or shorter samples, and check that the script takes its config from get_strategy()"
        )
    return Finding.error("does-not-fit", "", message, hint)


def _as_json(
    outcome: Outcome | None, device_memory: int | None, suggestions: Sequence[Suggestion], findings: Sequence[Finding]
) -> dict[str, object]:
    ranks = outcome.ranks if outcome else {}
    stopped_at = outcome.fullest.stopped_at if outcome else None
    return {
        "ok": not errors_in(findings),
        "peak_bytes": outcome and outcome.fullest.peak_bytes,
        "parts": dict(outcome.fullest.parts) if outcome else {},
        "needed_bytes": outcome and outcome.needed_bytes,
        "device_bytes": device_memory,
        "stopped_at": {"file": stopped_at[0], "line": stopped_at[1]} if stopped_at else None,
        "ranks": [
            {"rank": number, "peak_bytes": rank.peak_bytes, "parts": dict(rank.parts)} for number, rank in ranks.items()
        ],
        "suggestions": [
            {"flags": suggestion.flags, "set": suggestion.settings, "peak_bytes": suggestion.peak_bytes}
            for suggestion in suggestions
        ],
        "findings": [asdict(finding) for finding in findings],
    }
