"""The sbatch options that a job gets."""

from __future__ import annotations

import distcore
from distcore_slurm.flags import Flags, sbatch_options
from distcore_slurm.options import SlurmOptions, seconds_in
from distcore_slurm.resources import resource_directives

_WARNING_SECONDS = 120


def directives_for(job: distcore.Job, options: SlurmOptions) -> Flags:
    settings = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        **resource_directives(job, options),
    }
    directives: Flags = {name: str(value) for name, value in settings.items() if value}
    own = sbatch_options(options)
    if not options.requeue:
        return directives | {"no-requeue": True} | own
    # If the warning signal were due as soon as the job starts, the job would be requeued for ever.
    limit = seconds_in(str(options.time or "unlimited"))
    warning = max(min(_WARNING_SECONDS, limit // 4), 1) if limit else _WARNING_SECONDS
    return {**directives, "requeue": True, "open-mode": "append", "signal": f"USR1@{warning}", **own}
