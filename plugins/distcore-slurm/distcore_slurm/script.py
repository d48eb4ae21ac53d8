"""Write the batch script, so that everything but the ``setup`` lines stays text."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence

import distcore
from distcore_slurm.directives import Directives
from distcore_slurm.options import SlurmOptions

_DIRECTIVE = "#SBATCH "
#: EX_TEMPFAIL.
_STOPPED = 75
_SRUN = (
    "srun",
    "--ntasks-per-node=1",
    "--export=ALL",  # whatever sbatch's --export was, the tasks need this script's variables
    # The launchers end each other when one fails, and keep its exit code. --wait is for one that never started.
    "--kill-on-bad-exit=0",
    "--wait=60",
)
_UNTIL_THE_STEP_ENDS = """\
step=$!
# Pass USR1 on, and outlast TERM, which Slurm sends to the tasks too, so that they have the time to save.
trap 'interrupted=1; kill -USR1 "$step" 2>/dev/null' USR1
trap 'interrupted=1' TERM
interrupted=1
while [ -n "$interrupted" ]; do
  interrupted=
  wait "$step"
  status=$?
done
"""
_REQUEUE = f"""\
# A job that was cancelled stops in the same way, but is no longer RUNNING.
job=$SLURM_JOB_ID
if [ -n "${{SLURM_ARRAY_TASK_ID-}}" ]; then job=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID; fi
if [ "$status" = {_STOPPED} ] && [ "$(squeue --noheader --jobs="$job" --format=%T)" = RUNNING ]; then
  echo "distcore: job $job stopped before its end, and is requeued"
  scontrol requeue "$job"
fi
"""


def write_script(job: distcore.Job, options: SlurmOptions, directives: Directives) -> str:
    # From Slurm 22.05 on, srun does not inherit --cpus-per-task.
    srun = [*_SRUN, *(f"--{name}={value}" for name, value in directives.items() if name == "cpus-per-task")]
    lines = [
        "#!/bin/bash",
        *(_DIRECTIVE + _directive(name, value) for name, value in directives.items()),
        "",
        "unset MASTER_ADDR MASTER_PORT  # the submitting shell's are another job's",
        *(["set -e", *options.setup, "set +e"] if options.setup else []),
        "export DISTCORE_ENVIRONMENT=slurm",
        f"export DISTCORE_CONFIG={_quote(job.config)}",
        f"export DISTCORE_STOPPED_CODE={_STOPPED}" if options.requeue else "unset DISTCORE_STOPPED_CODE",
        "",
        f"{' '.join(srun)} \\",
        f"  {_command(options.python or sys.executable, job.arguments)} &",
    ]
    return "\n".join(lines) + f"\n{_UNTIL_THE_STEP_ENDS}{_REQUEUE if options.requeue else ''}" + 'exit "$status"\n'


def read_directives(script: str) -> list[str]:
    """The options in the header of a script that ``write_script`` wrote, as arguments for sbatch."""
    header = script.partition("\n\n")[0].split("\n")
    return [word for line in header if line.startswith(_DIRECTIVE) for word in shlex.split(line)[1:]]


def _directive(name: str, value: str | bool) -> str:
    """sbatch splits a directive at spaces, ends it at ``#``, and takes a backslash as an escape even in quotes."""
    if isinstance(value, bool):
        return f"--{name}"
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return f"--{name}={value}"
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'--{name}="{escaped}"'


def _command(python: str, arguments: Sequence[str]) -> str:
    program = f"~/{_quote(python[2:])}" if python.startswith("~/") else _quote(python)
    command = " ".join([program, *map(_quote, arguments)])
    # srun would take a lone colon for the start of a second, heterogeneous step.
    return f"/bin/bash -c {_quote(f'exec {command}')}" if ":" in arguments else command


def _quote(text: str) -> str:
    """One word on one line: sbatch reads the script by lines, with no regard for the shell's quotes."""
    if text.isprintable():
        return shlex.quote(text)
    plain = {*range(0x20, 0x7F)} - {*b"'\\"}
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
