"""distcore logs"""

from __future__ import annotations

import click

from distcore.jobs.handle import find_job


@click.command("logs")
@click.argument("job_id", metavar="ID")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
def command(job_id: str, follow: bool) -> None:
    """Print a submitted job's output."""
    for piece in find_job(job_id)._stream_logs(follow):
        click.echo(piece.encode(errors="replace"), nl=False)
