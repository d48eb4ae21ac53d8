"""distcore submit"""

from __future__ import annotations

import contextlib
import sys
from dataclasses import asdict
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
)
from distcore.errors import ConfigError, DistcoreError
from distcore.jobs.flags import LauncherFlags
from distcore.jobs.handle import SubmittedJob
from distcore.jobs.submission import Request, Submission, prepare, send
from distcore.launch.flags import LAUNCHER_OPTIONS


@click.command("submit", context_settings={"allow_interspersed_args": False})
@click.option("--to", "target", required=True, metavar="TARGET", help="The cluster's plugin.")
@click.option("--name", metavar="NAME", help="The job's name; default: the script's.")
@click.option("--snapshot", is_flag=True, help="Freeze the code as it is now, and deliver it to the nodes.")
@click.option("--dry-run", is_flag=True, help="Print what would be sent, and send nothing.")
@click.option("--allow-secrets", is_flag=True, help="Only warn of what looks like a secret, for a false alarm.")
@click.option("--wait", is_flag=True, help="Follow the job, and exit with its code.")
@json_flag
@config_flags
@job_arguments
@click.pass_context
def command(context: click.Context, /, as_json: bool, wait: bool, **flags: Any) -> None:
    """Check the config, then send the job to a cluster. Without --snapshot, SCRIPT is a path on the nodes."""
    try:
        submission = prepare(_request(context, flags))
        print_findings(submission.warnings)
        job = None if flags["dry_run"] else send(submission, lambda text: echo(f"distcore: warning: {text}", err=True))
    except DistcoreError as error:
        if as_json:
            findings = error.findings if isinstance(error, ConfigError) else []
            print_json({"ok": False, "error": str(error), "findings": [asdict(finding) for finding in findings]})
        raise
    if as_json:
        print_json(_report(submission, job))
    elif job is None:
        text = submission.rendered.text
        click.echo(text.encode(errors="surrogateescape"), nl=not text.endswith("\n"))
    else:
        click.echo(f"submitted {job.id}")
        print_table(submission.target.commands(job.id).items(), indent=2)
    if wait and job is not None:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            sys.exit(job._follow())


command.params += LAUNCHER_OPTIONS


def _request(context: click.Context, flags: dict[str, Any]) -> Request:
    return Request(
        target=flags["target"],
        script=flags["script"],
        arguments=flags["arguments"],
        configs=flags["files"],
        overrides=config_from_flags(flags),
        device_kind=devices_wanted(flags),
        flags=LauncherFlags.from_context(context),
        name=flags["name"],
        snapshot=flags["snapshot"],
        dry_run=flags["dry_run"],
        allow_secrets=flags["allow_secrets"],
    )


def _report(submission: Submission, job: SubmittedJob | None) -> dict[str, object]:
    return {
        "ok": True,
        "id": job.id if job else None,
        "name": submission.job.name,
        "target": submission.request.target,
        "snapshot": submission.snapshot_summary,
        **({"commands": dict(submission.target.commands(job.id))} if job else {"text": submission.rendered.text}),
        "findings": [asdict(finding) for finding in submission.warnings],
    }
