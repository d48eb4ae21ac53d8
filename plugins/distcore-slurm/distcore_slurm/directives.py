"""Which sbatch options a job gets, and what is wrong with those that it asks for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

import distcore
from distcore import Finding
from distcore_slurm.options import SlurmOptions, seconds_in

#: Options that distcore sets, or that would break the script, each with what to do instead.
_RESERVED = {
    "job-name": "pass --name",
    "nodes": "set resources.nodes",
    **dict.fromkeys(
        ("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-gpu"),
        "set resources.procs_per_node; each node has one task, which starts its workers",
    ),
    **{name: f"set slurm.{name}" for name in ("partition", "account", "time", "requeue")},
    "no-requeue": "set slurm.requeue",
    "gpus-per-node": "set slurm.gpus_per_node",
    "cpus-per-task": "set slurm.cpus_per_task",
    "wait": "pass --wait",
    "test-only": "pipe the output of --dry-run into sbatch --test-only",
    "wrap": "put shell lines in slurm.setup",
    **dict.fromkeys(("parsable", "quiet", "help", "usage", "version"), "remove it"),
}
# The other options of sbatch 22.05. Later versions and sites' plugins have more, so a stranger is only warned of.
_TAKE_NO_VALUE = "contiguous hold ignore-pbs overcommit oversubscribe reboot spread-job use-min-nodes verbose".split()  # noqa: SIM905
_MAY_TAKE_A_VALUE = ("exclusive", "get-user-env", "nice", "no-kill", "propagate")
_TAKE_A_VALUE = """
    acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container core-spec
    cores-per-socket cpu-freq cpus-per-gpu deadline delay-boot dependency distribution error exclude export export-file
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-socket gpus-per-task gres gres-flags hint input
    kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network
    nodefile nodelist ntasks-per-core ntasks-per-socket open-mode output power prefer priority profile qos reservation
    signal sockets-per-node switches thread-spec threads-per-core time-min tmp uid wait-all-nodes wckey
""".split()  # noqa: SIM905
_KNOWN = {*_TAKE_NO_VALUE, *_MAY_TAKE_A_VALUE, *_TAKE_A_VALUE}
_WARNING_SECONDS = 120
_USR1 = r"([RB]{1,2}:)?((SIG)?USR1|10)(@[0-9]+)?"

#: An option's value, or True for one that has none.
Directives = dict[str, str | bool]


def directives_for(job: distcore.Job, options: SlurmOptions) -> Directives:
    own = _own_options(options)
    gpus, cpus = options.gpus_per_node, options.cpus_per_task
    if gpus is None and job.plan.resources.accelerator == "gpu" and not _asks_for_gpus(own):
        gpus = job.procs_per_node
    if cpus is None and not {"exclusive", "cpus-per-gpu"} & own.keys():
        cpus = job.procs_per_node or _count(gpus)  # or Slurm confines all of a node's workers to one CPU
    settings = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "gpus-per-node": gpus,
        "cpus-per-task": cpus,
    }
    directives: Directives = {name: str(value) for name, value in settings.items() if value}
    if not options.requeue:
        return directives | {"no-requeue": True} | own
    # Were the warning due as soon as the job starts, it would be requeued for ever.
    limit = seconds_in(str(options.time or "unlimited"))
    warning = max(min(_WARNING_SECONDS, limit // 4), 1) if limit else _WARNING_SECONDS
    return {**directives, "requeue": True, "open-mode": "append", "signal": f"USR1@{warning}", **own}


def check_options(options: SlurmOptions) -> Iterator[Finding]:
    seen: set[str] = set()
    for written, value in options.options.items():
        name, key = _long_name(written), f"slurm.options.{written}"
        completions = [] if name in _KNOWN else sorted(full for full in {*_KNOWN, *_RESERVED} if full.startswith(name))
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            key = "slurm.options" if not written.isprintable() else key
            message = f"{written[:60]!r} is not the long name of an sbatch option"
            yield Finding.error("invalid-value", key, message, "write, for example, mem: 64G")
        elif name in _RESERVED:
            yield Finding.error("reserved-sbatch-option", key, f"--{name} cannot be set here", _RESERVED[name])
        elif completions:  # sbatch takes an abbreviation, which could stand for a reserved option
            hint = distcore.did_you_mean(name, completions)
            yield Finding.error("invalid-value", key, "write the option's name in full", hint)
        elif name in seen:
            yield Finding.error("conflicting-keys", key, f"--{name} is given twice", "keep one")
        elif name not in _KNOWN:
            hint = distcore.did_you_mean(name, {*_KNOWN, *_RESERVED})
            hint = hint if hint.endswith("?") else "nothing, if your cluster's sbatch --help lists it"
            yield Finding.warning("unknown-sbatch-option", key, f"sbatch 22.05 has no option --{name}", hint)
        elif name in _TAKE_A_VALUE and isinstance(value, bool):
            yield Finding.error("invalid-value", key, f"--{name} needs a value", "give one in quotes, or remove it")
        elif name in _TAKE_NO_VALUE and isinstance(_read_value(name, value), str):
            yield Finding.error("invalid-value", key, f"--{name} takes no value", "write true or false")
        elif options.requeue and name == "open-mode" and value != "append":
            yield Finding.error("conflicting-keys", key, "a requeued job would overwrite its log", "remove it")
        elif options.requeue and name == "signal" and not re.fullmatch(_USR1, str(value), re.IGNORECASE):
            message = "slurm.requeue needs USR1, which stops the job without ending it"
            yield Finding.error("conflicting-keys", key, message, "write USR1@SECONDS")
        elif options.cpus_per_task and name == "cpus-per-gpu":
            yield Finding.error("conflicting-keys", key, "sbatch refuses it beside slurm.cpus_per_task", "keep one")
        seen.add(name)


def check_resources(options: SlurmOptions, plan: distcore.Plan) -> Iterator[Finding]:
    """Whether a node's workers fit what it is given. Their number may be left to the node."""
    is_open = plan.world_source == "smallest"
    workers, gpus = plan.resources.procs_per_node or 1, _count(options.gpus_per_node)
    key, accelerator = "slurm.gpus_per_node", plan.resources.accelerator
    needs_gpus = accelerator == "gpu" or (accelerator == "auto" and gpus > 0)
    if needs_gpus and options.gpus_per_node is not None and gpus < workers:
        message = f"each node has {workers} worker(s) and {gpus} GPU(s)"
        yield Finding.error("too-few-gpus", key, message, f"set gpus_per_node to {workers}")
    elif not is_open:
        yield from _idle_gpus(gpus, workers if needs_gpus else 0)
    workers = max(workers, gpus) if is_open else workers
    if options.cpus_per_task and options.cpus_per_task < workers:
        message = f"a node has one task, so its {workers} workers share {options.cpus_per_task} CPU(s)"
        hint = f"set cpus_per_task to {options.cpus_per_task * workers}"
        yield Finding.warning("too-few-cpus", "slurm.cpus_per_task", message, hint)


def check_gpu_request(directives: Directives, job: distcore.Job) -> Iterator[Finding]:
    """What shows only once the job's number of workers is settled."""
    if job.plan.world_source == "smallest" and job.procs_per_node:
        yield from _idle_gpus(_count(directives.get("gpus-per-node")), job.procs_per_node)
    if job.plan.resources.accelerator == "gpu" and not _asks_for_gpus(directives):
        message = "the accelerator is gpu, but the job asks Slurm for none"
        yield Finding.warning("no-gpus-requested", "slurm.gpus_per_node", message, "set slurm.gpus_per_node")


def _idle_gpus(given: int, used: int) -> Iterator[Finding]:
    if given > used:
        message = f"each node is given {given} GPU(s) and uses {used}"
        hint = f"set gpus_per_node to {used}" + (f", or resources.procs_per_node to {given}" if used else "")
        yield Finding.warning("idle-gpus", "slurm.gpus_per_node", message, hint)


def _own_options(options: SlurmOptions) -> Directives:
    values = {_long_name(name): _read_value(_long_name(name), value) for name, value in options.options.items()}
    # Those without a value go last: one that we do not know may want one, and would take the next option for it.
    return {name: value for name, value in sorted(values.items(), key=lambda item: item[1] is True) if value}


def _long_name(written: str) -> str:
    return written.removeprefix("--").replace("_", "-")


def _read_value(name: str, value: str | float | bool) -> str | bool:
    if isinstance(value, bool) or name in _TAKE_NO_VALUE or name == "exclusive":
        with contextlib.suppress(ValueError):
            return distcore.as_boolean(value)
    return str(value)


def _asks_for_gpus(directives: Mapping[str, str | bool]) -> bool:
    return any(name.startswith("gpus") for name in directives) or "gpu" in str(directives.get("gres", ""))


def _count(gpus: int | str | None) -> int:
    return sum(int(kind.rpartition(":")[2]) for kind in str(gpus or 0).split(","))
