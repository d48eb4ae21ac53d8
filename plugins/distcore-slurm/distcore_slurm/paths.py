"""Check the files that a job refers to. The nodes usually share this machine's file system."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

import distcore
from distcore import Finding
from distcore_slurm.flags import sbatch_options, uses_container
from distcore_slurm.options import SlurmOptions

_CODE_AND_CONFIG_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".gin")


def check_paths(job: distcore.Job, options: SlurmOptions, snapshots: str) -> Iterator[Finding]:
    """``snapshots`` is the folder that holds the snapshots."""
    flags = sbatch_options(options)
    directory = str(flags.get("chdir", ""))
    if job.script and not (uses_container(options) or os.path.exists(os.path.join(directory, job.script))):
        # The script may be on the nodes' own disks, or a setup line or an earlier job may put it in place.
        may_appear = os.path.isabs(job.script) or options.setup or flags.keys() & {"chdir", "dependency"}
        severity = Finding.warning if may_appear else Finding.error
        hint = "check the path; for a script that only the nodes have, give its absolute path"
        yield severity("missing-script", "", f"there is no script {job.script!r} on this machine", hint)

    for name in ("output", "error"):
        folder = os.path.join(directory, os.path.dirname(str(flags.get(name, ""))))
        if folder and "%" not in folder and not os.path.isdir(folder):
            message = f"there is no folder {folder!r} here; without it, an older Slurm fails the job with no log"
            yield Finding.warning(
                "missing-log-folder", f"slurm.options.{name}", message, f"mkdir -p {shlex.quote(folder)}"
            )

    if job.snapshot is not None:
        # The job runs in the folder that it was submitted from, so that relative paths to data keep working.
        for path in dict.fromkeys(argument.rpartition("=")[2] for argument in job.arguments):
            is_frozen = path.startswith(os.path.join(snapshots, ""))
            if (
                path.endswith(_CODE_AND_CONFIG_SUFFIXES)
                and not is_frozen
                and os.path.isfile(os.path.join(directory, path))
            ):
                message = f"the job will read {path!r} as it is when the job starts, and not from the snapshot"
                hint = "do not edit it while the job is queued, or have the script find it through __file__"
                yield Finding.warning("unfrozen-file", "", message, hint)
