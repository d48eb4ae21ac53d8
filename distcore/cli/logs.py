"""distcore logs"""

from __future__ import annotations

import click

from distcore.jobs.handle import find_job


@click.command("logs")
@click.argument("job", metavar="ID|NAME")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start with the last N lines.")
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Print only this rank's lines.")
def command(job: str, follow: bool, tail: int | None, rank: int | None) -> None:
    """Print a submitted job's output. A name means the newest job that has it."""
    for piece in find_job(job)._stream_logs(follow, tail, rank):
        click.echo(piece.encode(errors="replace"), nl=False)
