"""distcore jobs"""

from __future__ import annotations

from dataclasses import asdict

import click

from distcore.cli.shared import echo, json_flag, print_json, print_table
from distcore.jobs import records
from distcore.jobs.handle import SubmittedJob
from distcore.jobs.listing import statuses_of

_LONGEST_REASON = 100


@click.command("jobs")
@click.option("--last", type=click.IntRange(1), metavar="N", help="List only the newest N.")
@json_flag
def command(last: int | None, as_json: bool) -> None:
    """List the jobs that you have submitted, oldest first, with their states."""
    found = list(records.load_all(last, lambda text: echo(f"distcore: warning: {text}", err=True)))
    statuses = statuses_of([SubmittedJob(path, record) for path, record in found])
    jobs = [(record, status) for (_, record), status in zip(found, statuses, strict=True)]
    if as_json:
        entries = [asdict(record) | asdict(status) for record, status in jobs]
        print_json({"jobs": [{key: value for key, value in entry.items() if key != "outcome"} for entry in entries]})
    elif not jobs:
        echo("no jobs have been submitted")
    else:
        rows = [
            [
                *(record.id, record.name, record.target, record.submitted_at[:16].replace("T", " "), status.state),
                "" if status.exit_code is None else status.exit_code,
                " ".join(status.reason.split())[:_LONGEST_REASON],
            ]
            for record, status in jobs
        ]
        print_table([["ID", "NAME", "TARGET", "SUBMITTED", "STATE", "EXIT", "REASON"], *rows])
