"""Write the batch script. Only the ``setup`` lines are shell code; all other text from the user is quoted."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence

import distcore
from distcore_slurm.flags import Flags, srun_options, uses_container
from distcore_slurm.options import SlurmOptions
from distcore_slurm.resources import prefers_site_cpus

_DIRECTIVE = "#SBATCH "
_MINIMUM_CPUS = (
    "# distcore submit leaves out the next line if the partition has a DefCpuPerGPU, which it would override."
)
#: The exit code with which a job asks to be requeued: EX_TEMPFAIL.
_STOPPED = 75
#: The exit code of a launcher that has lost another. srun exits with its tasks' highest, so it is above any signal's.
_NODE_LOST = 250
_MAX_LOST_NODES = 3
_SRUN_DEFAULTS: Flags = {
    "ntasks-per-node": "1",
    "export": "ALL",  # whatever sbatch's --export was, the tasks need this script's variables
    # The launchers end each other when one fails, and keep its exit code. --wait is for one that never started.
    "kill-on-bad-exit": "0",
    "wait": "60",
}
_RECORD_THE_END = """\
distcore_job=${SLURM_JOB_ID-} distcore_signal=
if [ -n "${SLURM_ARRAY_TASK_ID-}" ]; then distcore_job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
# `distcore jobs` reads this line once Slurm has forgotten the job.
trap 'echo "distcore: job $distcore_job ended with exit code $?$distcore_signal" >&2' EXIT
trap 'distcore_signal=" after SIGTERM"; exit 143' TERM
"""
_WAIT_FOR_THE_STEP = """\
step=$!
# Pass USR1 on to srun. Survive TERM, which Slurm also sends to the tasks, so that they have time to save.
trap 'interrupted=1; kill -USR1 "$step" 2>/dev/null' USR1
trap 'interrupted=1; distcore_signal=" after SIGTERM"' TERM
interrupted=1
while [ -n "$interrupted" ]; do
  interrupted=
  wait "$step"
  status=$?
done
"""
_PASS_ON_KILL_WAIT = (
    r"""export DISTCORE_CLUSTER_GRACE=$(scontrol show config | sed -n 's/^KillWait *= *\([0-9]*\).*/\1/p')"""
)
_ASK_FOR_REQUEUES = f"export DISTCORE_STOPPED_CODE={_STOPPED} DISTCORE_NODE_LOST_CODE={_NODE_LOST}"
_REQUEUE = f"""\
reason=
if [ "$status" = {_STOPPED} ]; then reason="stopped before its end"; fi
# srun gives 137 for a launcher that was killed, and so does a launcher for a rank. Only the log tells them apart.
killed='/^distcore: job .* ended with/ {{ seen = 0 }} /^srun: error: .*: Killed$/ {{ seen = 1 }} END {{ exit !seen }}'
if [ "$status" = 137 ] && [ -f /proc/$$/fd/2 ] && awk "$killed" /proc/$$/fd/2; then status={_NODE_LOST}; fi
if [ "$status" = {_NODE_LOST} ]; then
  status=1 lost=${{SLURM_RESTART_COUNT:-0}}
  # That counts every requeue. The log, which is appended to, shows how many were for a lost launcher.
  if [ -f /proc/$$/fd/1 ]; then lost=$(grep -ac "distcore: job $distcore_job lost a launcher" /proc/$$/fd/1); fi
  if [ "$lost" -lt {_MAX_LOST_NODES} ]; then reason="lost a launcher"; fi
fi
# A cancelled job stops with the same codes, but its state is no longer RUNNING.
if [ -n "$reason" ] && [ "$(squeue --noheader --jobs="$distcore_job" --format=%T)" = RUNNING ]; then
  echo "distcore: job $distcore_job $reason, and is requeued"
  scontrol requeue "$distcore_job"
fi
"""


def write_script(job: distcore.Job, options: SlurmOptions, directives: Flags, snapshot_folder: str | None) -> str:
    python = options.python or ("python" if uses_container(options) else sys.executable)
    import_folders = [f"{snapshot_folder}/{folder}" for folder in job.snapshot.python_path] if job.snapshot else []
    header = []
    cpus = []
    for name, value in directives.items():
        if name == "cpus-per-task":  # from Slurm 22.05 on, srun does not inherit it
            cpus = [f"--cpus-per-task={value}"]
            if prefers_site_cpus(job, options):
                header.append(_MINIMUM_CPUS)
                cpus = ['${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}']
        header.append(_DIRECTIVE + _directive(name, value))
    lines = [
        "#!/bin/bash",
        *header,
        "",
        _RECORD_THE_END,
        "unset MASTER_ADDR MASTER_PORT  # values from the submitting shell belong to another job",
        *(["set -e", *options.setup, "set +e"] if options.setup else []),
        "export DISTCORE_ENVIRONMENT=slurm",
        f"export DISTCORE_CONFIG={_quote(job.config)}",
        _ASK_FOR_REQUEUES if options.requeue else "unset DISTCORE_STOPPED_CODE DISTCORE_NODE_LOST_CODE",
        *([_PASS_ON_KILL_WAIT] if job.grace is None else []),
        "",
        f"srun {' '.join([*cpus, *_srun_flags(options, snapshot_folder)])} \\",
        f"  {_command(python, job.arguments, import_folders)} &",
    ]
    return "\n".join(lines) + f"\n{_WAIT_FOR_THE_STEP}{_REQUEUE if options.requeue else ''}" + 'exit "$status"\n'


def read_directives(script: str) -> list[str]:
    """The options in the header of a script from ``write_script``, as arguments for sbatch."""
    header = script.partition("\n\n")[0].split("\n")
    directives = [line.removeprefix(_DIRECTIVE) for line in header if line.startswith(_DIRECTIVE)]
    words = []
    for directive in directives:
        words += shlex.split(directive) if '"' in directive else directive.split()
    return words


def without_minimum_cpus(script: str) -> str:
    return re.sub(rf"^{re.escape(_MINIMUM_CPUS)}\n.*\n", "", script, count=1, flags=re.MULTILINE)


def _srun_flags(options: SlurmOptions, snapshot_folder: str | None) -> list[str]:
    flags = _SRUN_DEFAULTS | srun_options(options)
    words = []
    mounts = []
    if options.container is not None:
        words = [f"--container-image={_quote(options.container.image)}"]
        words += [] if "container-workdir" in flags else ['--container-workdir="$PWD"']
        mounts = [
            '"$PWD:$PWD"',
            *(_quote(mount if ":" in mount else f"{mount}:{mount}") for mount in options.container.mounts),
        ]
    elif "container-mounts" in flags:
        mounts = [_quote(str(flags.pop("container-mounts")))]
    if snapshot_folder and (options.container or flags.keys() & {"container-image", "container-name"}):
        mounts.append(_quote(f"{snapshot_folder}:{snapshot_folder}"))
    words += [f"--container-mounts={','.join(mounts)}"] if mounts else []
    return [
        *words,
        *(f"--{name}" if value is True else f"--{name}={_quote(str(value))}" for name, value in flags.items()),
    ]


def _directive(name: str, value: str | bool) -> str:
    """sbatch splits a directive at spaces, ends it at ``#``, and treats a backslash as an escape even in quotes."""
    if isinstance(value, bool):
        return f"--{name}"
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return f"--{name}={value}"
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'--{name}="{escaped}"'


def _command(python: str, arguments: Sequence[str], import_folders: Sequence[str]) -> str:
    program = f"~/{_quote(python[2:])}" if python.startswith("~/") else _quote(python)
    command = " ".join([program, *map(_quote, arguments)])
    if import_folders:  # set in the task, because a container's own PYTHONPATH would replace the batch script's
        folders = _quote(":".join(map(os.path.normpath, import_folders)))
        return "/bin/bash -c " + _quote(f"PYTHONPATH={folders}${{PYTHONPATH:+:$PYTHONPATH}} exec {command}")
    # srun would take a lone colon for the start of a second, heterogeneous step.
    return f"/bin/bash -c {_quote(f'exec {command}')}" if ":" in arguments else command


def _quote(text: str) -> str:
    """Quote text as one word on one line. sbatch reads the script by lines, with no regard for the shell's quotes."""
    if text.isprintable():
        return shlex.quote(text)
    plain = {*range(0x20, 0x7F)} - {*b"'\\"}
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
