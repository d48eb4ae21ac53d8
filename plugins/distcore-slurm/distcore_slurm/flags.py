"""The options that the user writes for sbatch and srun, and what is wrong with them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

import distcore
from distcore import Finding
from distcore_slurm.options import SlurmOptions

#: Each option's value by its long name, or True for an option that has no value.
Flags = dict[str, str | bool]

_ONE_TASK = "set resources.procs_per_node; each node has one task, which starts its workers"
_TASK_COUNTS = dict.fromkeys(("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"), _ONE_TASK)
#: Options that distcore sets, or that would break the script, each with what to do instead.
_RESERVED = {
    "job-name": "pass --name",
    "nodes": "set resources.nodes",
    **_TASK_COUNTS,
    **{name: f"set slurm.{name}" for name in ("partition", "account", "time", "requeue")},
    "no-requeue": "set slurm.requeue",
    "gpus-per-node": "set slurm.gpus_per_node",
    "cpus-per-task": "set slurm.cpus_per_task",
    "wait": "pass --wait",
    "test-only": "pipe the output of --dry-run into sbatch --test-only",
    "wrap": "put shell lines in slurm.setup",
    **dict.fromkeys(("parsable", "quiet", "help", "usage", "version"), "remove it"),
}
_RESERVED_FOR_SRUN = {
    "nodes": "set resources.nodes",
    **_TASK_COUNTS,
    "cpus-per-task": "set slurm.cpus_per_task",
    "export": "set variables in env or in slurm.setup; the tasks need those of the batch script",
    "kill-on-bad-exit": "remove it; the nodes end each other when one fails",
    **dict.fromkeys(("output", "error"), "put it in slurm.options, where `distcore logs` finds it"),
    **dict.fromkeys(("multi-prog", "pty", "test-only", "help", "usage", "version"), "remove it"),
}
# sbatch's other options. Later versions and sites' plugins have more, so an unknown option is only a warning.
_TAKE_NO_VALUE = """
    contiguous hold ignore-pbs overcommit oversubscribe reboot spread-job stepmgr use-min-nodes verbose
""".split()  # noqa: SIM905
_MAY_TAKE_A_VALUE = ("exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "resv-ports")
_TAKE_A_VALUE = """
    acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container core-spec
    cores-per-socket cpu-freq cpus-per-gpu deadline delay-boot dependency distribution error exclude export export-file
    extra extra-node-info gid gpu-bind gpu-freq gpus gpus-per-socket gpus-per-task gres gres-flags hint input
    kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network
    nodefile nodelist ntasks-per-core ntasks-per-socket open-mode output power prefer priority profile qos reservation
    segment signal sockets-per-node switches thread-spec threads-per-core time-min tmp tres-bind tres-per-task uid
    wait-all-nodes wckey
""".split()  # noqa: SIM905
_KNOWN = {*_TAKE_NO_VALUE, *_MAY_TAKE_A_VALUE, *_TAKE_A_VALUE}
_USR1 = r"([RB]{1,2}:)?((SIG)?USR1|10)(@[0-9]+)?"


def sbatch_options(options: SlurmOptions) -> Flags:
    return {name: value for name, value in _read(options.options).items() if not _is_for_containers(name)}


def srun_options(options: SlurmOptions) -> Flags:
    """Given to sbatch, a container's options would put the batch script in the container, which has no srun."""
    moved = {name: value for name, value in _read(options.options).items() if _is_for_containers(name)}
    return moved | _read(options.srun_options)


def uses_container(options: SlurmOptions) -> bool:
    return bool(options.container or srun_options(options).keys() & {"container", "container-image", "container-name"})


def check_options(options: SlurmOptions) -> Iterator[Finding]:
    seen: set[str] = set()
    for written, value in options.options.items():
        name = _long_name(written)
        key = f"slurm.options.{written}"
        finding = _check_name(written, "slurm.options", _RESERVED, _KNOWN, seen)
        finding = finding or _check_sbatch_value(name, value, key, options)
        if finding:
            yield finding
    seen = set(filter(_is_for_containers, seen))
    for written in options.srun_options:
        finding = _check_name(written, "slurm.srun_options", _RESERVED_FOR_SRUN, set(), seen)
        if finding:
            yield finding
    repeated = sorted(seen & {"container-image", "container-mounts"})
    if options.container and repeated:
        message = f"--{repeated[0]} is also given as an option"
        yield Finding.error("conflicting-keys", "slurm.container", message, "keep it only in slurm.container")


def _check_name(
    written: str, section: str, reserved: Mapping[str, str], known: set[str], seen: set[str]
) -> Finding | None:
    name = _long_name(written)
    key = f"{section}.{written}"
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        message = f"{written[:60]!r} is not the long name of an option"
        return Finding.error(
            "invalid-value", key if written.isprintable() else section, message, "write, for example, mem: 64G"
        )
    if name in reserved:
        return Finding.error("reserved-sbatch-option", key, f"--{name} cannot be set here", reserved[name])
    # Slurm accepts an abbreviation, which would get past the checks of the full name.
    completions = [full for full in {*known, *reserved} if full.startswith(name)]
    if name not in known and completions:
        hint = distcore.did_you_mean(name, completions)
        return Finding.error("invalid-value", key, "write the option's name in full", hint)
    if name in seen:
        return Finding.error("conflicting-keys", key, f"--{name} is given twice", "keep one")
    seen.add(name)
    return None


def _check_sbatch_value(name: str, value: str | bool, key: str, options: SlurmOptions) -> Finding | None:
    if name not in _KNOWN and not _is_for_containers(name):
        hint = distcore.did_you_mean(name, {*_KNOWN, *_RESERVED})
        hint = hint if hint.endswith("?") else "nothing, if your cluster's sbatch --help lists it"
        return Finding.warning("unknown-sbatch-option", key, f"--{name} is not a known option of sbatch", hint)
    if name in _TAKE_A_VALUE and isinstance(value, bool):
        return Finding.error("invalid-value", key, f"--{name} needs a value", "give one in quotes, or remove it")
    if name in _TAKE_NO_VALUE and isinstance(_read_value(name, value), str):
        return Finding.error("invalid-value", key, f"--{name} takes no value", "write true or false")
    if options.requeue and name == "open-mode" and value != "append":
        return Finding.error("conflicting-keys", key, "a requeued job would overwrite its log", "remove it")
    if options.requeue and name == "signal" and not re.fullmatch(_USR1, str(value), re.IGNORECASE):
        message = "slurm.requeue needs USR1, which asks the job to stop without killing it"
        return Finding.error("conflicting-keys", key, message, "write USR1@SECONDS")
    if options.cpus_per_task and name == "cpus-per-gpu":
        return Finding.error("conflicting-keys", key, "sbatch refuses it beside slurm.cpus_per_task", "keep one")
    return None


def _is_for_containers(name: str) -> bool:
    return name == "container" or name.startswith(("container-", "no-container-"))


def _read(written: Mapping[str, str | bool]) -> Flags:
    values = {_long_name(name): _read_value(_long_name(name), value) for name, value in written.items()}
    # Options without a value go last. One that we do not know may need a value, and would consume the next option.
    return {name: value for name, value in sorted(values.items(), key=lambda item: item[1] is True) if value}


def _long_name(written: str) -> str:
    return written.removeprefix("--").replace("_", "-")


def _read_value(name: str, value: str | bool) -> str | bool:
    if isinstance(value, bool) or name in _TAKE_NO_VALUE or name == "exclusive":
        with contextlib.suppress(ValueError):
            return distcore.as_boolean(value)
    return str(value)
