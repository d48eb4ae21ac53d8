"""distcore cancel"""

from __future__ import annotations

import sys

import click

from distcore.cli.shared import echo
from distcore.errors import DistcoreError
from distcore.jobs.handle import find_job


@click.command("cancel")
@click.argument("job_ids", metavar="ID...", nargs=-1, required=True)
def command(job_ids: tuple[str, ...]) -> None:
    """Cancel submitted jobs. If one cannot be cancelled, the others still are."""
    code = 0
    for job_id in job_ids:
        try:
            echo(f"cancelled {job_id}" if find_job(job_id).cancel() else f"{job_id} has already ended")
        except DistcoreError as error:
            echo(f"distcore: error: {error}", err=True)
            code = 1
    sys.exit(code)
