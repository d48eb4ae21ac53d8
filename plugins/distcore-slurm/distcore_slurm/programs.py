"""Run Slurm's own programs."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import distcore

_COMMAND_SECONDS = 120
#: A federation puts the number of a job's first cluster in the bits of its id from this one up.
_FIRST_FEDERATED_ID = 1 << 26


class NoAnswer(distcore.SubmitError):
    """The controller did not answer. It may do so later."""


class Cluster(NamedTuple):
    """The cluster that a job was sent to, whatever this shell's settings are."""

    #: None for the one that ``config_file`` describes.
    name: str | None
    config_file: str | None

    @classmethod
    def of(cls, job: distcore.JobReference) -> Cluster:
        return cls(job.details.get("cluster"), job.details.get("SLURM_CONF"))

    def ask(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        scope = [f"--clusters={self.name}"] if self.name else []
        # Such variables are filters, and would hide jobs.
        changes: dict[str, str | None] = {name: None for name in os.environ if name.startswith(("SCANCEL_", "SQUEUE_"))}
        if self.config_file:
            changes["SLURM_CONF"] = self.config_file
        return run([program, *scope, *arguments], changes)


def is_federated(job: distcore.JobReference) -> bool:
    """Whether the job may have moved to a sibling of the cluster that it was sent to."""
    return job.id.isdecimal() and int(job.id) >= _FIRST_FEDERATED_ID


def run(command: Sequence[str], changes: Mapping[str, str | None], stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Run a program with these changes to the environment, in which None removes a variable."""
    environ = None
    if any(os.environ.get(name) != value for name, value in changes.items()):
        environ = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    try:
        return subprocess.run(
            command,
            input=stdin,
            env=environ,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_COMMAND_SECONDS,
        )
    except OSError as error:
        hint = "run this on the cluster's login node"
        if command[0] == "sbatch":
            hint += ", or copy the output of --dry-run there"
        raise distcore.SubmitError(f"cannot run {command[0]}: {error.strerror}; {hint}") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gave no answer in {_COMMAND_SECONDS} s; see squeue before you retry") from None
