"""distcore verify"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from distcore.api import examine, get_environment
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
from distcore.launch.nodes.placement import count_workers
from distcore.plan.resolved import Plan
from distcore.rehearsal.verification.checks import FEWEST_STEPS, Report, verify
from distcore.rehearsal.verification.runs import Runs
from distcore.resolve.read import job_config

#: Every rank is a process on this machine. So many may share its cores.
_RANKS_ON_ANY_MACHINE = 16


@click.command("verify", context_settings={"allow_interspersed_args": False})
@config_flags
@click.option(
    "--steps", type=click.IntRange(FEWEST_STEPS), default=6, metavar="N", help="The steps to compare; default 6."
)
@json_flag
@job_arguments
def command(
    script: str, arguments: Sequence[str], files: Sequence[str], steps: int, as_json: bool, **flags: Any
) -> None:
    """Check that an Engine script trains as it does in one process, and survives a preemption."""
    try:
        plan = _plan_for_this_machine(files, flags)
        require_script_file(script)
        with Runs.started(plan) as runs:
            report = verify(runs, [script, *arguments], steps)
    except ConfigError as error:
        report = Report(findings=error.findings)
    if as_json:
        print_json(_as_json(report))
    else:
        _print_report(report)
    sys.exit(1 if errors_in(report.findings) else 0)


def _plan_for_this_machine(files: Sequence[str], flags: dict[str, Any]) -> Plan:
    """All of the job's ranks run here. ``-n`` without ``--nodes`` is their number, whatever nodes the config has."""
    inputs = files or job_config()
    settings = config_from_flags(flags)
    if flags["procs_per_node"] and not flags["nodes"]:
        settings["resources.nodes"] = 1
    devices = devices_wanted(flags)
    if devices:
        config = examine(inputs, settings).config
        settings["resources.procs_per_node"] = count_workers(config, 1, devices, get_environment("local"))
    ranks = examine(inputs, settings).require_plan().world_size
    if ranks > max(os.cpu_count() or 1, _RANKS_ON_ANY_MACHINE):
        message = f"the job has {ranks} ranks, and verify would start all of them on this machine"
        hint = "pass a smaller -n, which keeps batch.global_size, and --set any degree that then does not fit"
        raise ConfigError(Finding.error("world-too-large", "resources", message, hint))
    return examine(inputs, settings | {"resources.nodes": 1, "resources.procs_per_node": ranks}).require_plan()


def _print_report(report: Report) -> None:
    for agreement in report.agreements:
        echo(f"{agreement.name}: {agreement.summary}")
        rows = [
            [quantity, f"{size:.1e}", f"(tolerance {limit:.1e})"]
            for quantity, (size, limit) in agreement.closest.items()
        ]
        print_table(rows, indent=2)
    print_findings(report.findings, err=False)
    if errors_in(report.findings) or report.reference is None:
        return
    if report.reference.stopped_at:
        file, line = report.reference.stopped_at
        echo(f"Verified, up to {list(report.reference.steps)[-1]} at {file}:{line}. The rest was not run.")
    else:
        echo("Verified, to the script's end.")


def _as_json(report: Report) -> dict[str, object]:
    return {
        "ok": not errors_in(report.findings),
        "steps": len(report.reference.steps) if report.reference else 0,
        "passed": {
            agreement.name: {
                quantity.replace(" ", "_"): {"difference": size, "tolerance": limit}
                for quantity, (size, limit) in agreement.closest.items()
            }
            for agreement in report.agreements
        },
        "findings": [asdict(finding) for finding in report.findings],
    }
