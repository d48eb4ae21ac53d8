"""distcore cancel"""

from __future__ import annotations

import sys

import click

from distcore.cli.shared import echo
from distcore.errors import DistcoreError
from distcore.jobs.listing import job_to_cancel


@click.command("cancel")
@click.argument("jobs", metavar="ID|NAME...", nargs=-1, required=True)
def command(jobs: tuple[str, ...]) -> None:
    """Cancel submitted jobs. If one cannot be cancelled, the others still are."""
    code = 0
    for id_or_name in jobs:
        try:
            job = job_to_cancel(id_or_name)
            echo(f"cancelled {job.id}" if job.cancel() else f"{job.id} has already ended")
        except DistcoreError as error:
            echo(f"distcore: error: {error}", err=True)
            code = 1
    sys.exit(code)
