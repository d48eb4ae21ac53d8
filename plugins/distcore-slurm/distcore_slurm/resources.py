"""How many GPUs and CPUs each node is given, and whether its workers fit them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import distcore
from distcore import Finding
from distcore_slurm.flags import Flags, sbatch_options
from distcore_slurm.options import SlurmOptions


@dataclass(frozen=True)
class GpuRequest:
    """The setting that asks for GPUs."""

    key: str
    #: None if the count depends on the hardware.
    per_node: int | None


def gpu_request(options: SlurmOptions, nodes: int) -> GpuRequest | None:
    if options.gpus_per_node is not None:
        return GpuRequest("slurm.gpus_per_node", _count(str(options.gpus_per_node)))
    for name, value in sbatch_options(options).items():
        key = f"slurm.options.{name}"
        if name == "gpus-per-task":  # a node has one task
            return GpuRequest(key, _count(str(value)))
        if name == "gpus":
            total = _count(str(value))
            return GpuRequest(key, total and total // nodes)
        if name == "gpus-per-socket":
            return GpuRequest(key, None)
        if name in ("gres", "tres-per-task"):
            gpus = [item for item in str(value).split(",") if re.match(r"(gres[:/])?gpu($|[:=])", item)]
            if gpus:
                return GpuRequest(key, _count(",".join(gpus)))
    return None


def resource_directives(job: distcore.Job, options: SlurmOptions) -> dict[str, int | str | None]:
    own = sbatch_options(options)
    request = gpu_request(options, job.nodes)
    gpus = options.gpus_per_node
    if request is None and job.plan.resources.accelerator == "gpu":
        gpus = job.procs_per_node
    cpus = options.cpus_per_task
    # --exclusive=user and its like only keep others away. They allocate no more CPUs than were asked for.
    has_cpus = own.get("exclusive") is True or "cpus-per-gpu" in own or "cpu" in str(own.get("tres-per-task"))
    if cpus is None and not has_cpus:
        # Otherwise Slurm may confine all of a node's workers to one CPU. (--mincpus allocates none beside GPUs.)
        cpus = job.procs_per_node or (request.per_node if request else None)
    return {"gpus-per-node": gpus, "cpus-per-task": cpus}


def prefers_site_cpus(job: distcore.Job, options: SlurmOptions) -> bool:
    """Whether the job's CPUs are only our minimum, which the site's default for each GPU should replace."""
    request = gpu_request(options, job.nodes)
    accelerator = job.plan.resources.accelerator
    has_gpus = accelerator == "gpu" if request is None else request.per_node != 0
    return options.cpus_per_task is None and has_gpus and accelerator != "cpu"


def check_resources(options: SlurmOptions, plan: distcore.Plan) -> Iterator[Finding]:
    is_left_to_nodes = plan.world_source == "smallest"
    workers = plan.resources.procs_per_node or 1
    accelerator = plan.resources.accelerator
    request = gpu_request(options, plan.resources.nodes or 1)
    if request is not None and request.per_node is not None:
        gpus = request.per_node
        needs_gpus = accelerator == "gpu" or (accelerator == "auto" and gpus > 0)
        if needs_gpus and gpus < workers:
            message = f"each node has {workers} worker(s) and {gpus} GPU(s)"
            message += ", since a node has one task" if request.key.endswith("per-task") else ""
            yield Finding.error("too-few-gpus", request.key, message, _ask_for(workers, request))
        elif not is_left_to_nodes:
            yield from _idle_gpus(request, workers if needs_gpus else 0)
        workers = max(workers, gpus) if is_left_to_nodes else workers
    if options.cpus_per_task and options.cpus_per_task < workers:
        message = f"a node has one task, so its {workers} workers share {options.cpus_per_task} CPU(s)"
        hint = f"set cpus_per_task to {options.cpus_per_task * workers}"
        yield Finding.warning("too-few-cpus", "slurm.cpus_per_task", message, hint)


def check_gpu_request(options: SlurmOptions, directives: Flags, job: distcore.Job) -> Iterator[Finding]:
    """The problems that show only once the job's number of workers is settled."""
    request = gpu_request(options, job.nodes)
    if request and job.plan.world_source == "smallest" and job.procs_per_node:
        yield from _idle_gpus(request, job.procs_per_node)
    if job.plan.resources.accelerator == "gpu" and request is None and "gpus-per-node" not in directives:
        message = "the accelerator is gpu, but the job asks Slurm for none"
        yield Finding.warning("no-gpus-requested", "slurm.gpus_per_node", message, "set slurm.gpus_per_node")


def _idle_gpus(request: GpuRequest, used: int) -> Iterator[Finding]:
    if (request.per_node or 0) > used:
        message = f"each node is given {request.per_node} GPU(s) and uses {used}"
        hint = _ask_for(used, request) + (f", or resources.procs_per_node to {request.per_node}" if used else "")
        yield Finding.warning("idle-gpus", request.key, message, hint)


def _ask_for(count: int, request: GpuRequest) -> str:
    return ("" if request.key == "slurm.gpus_per_node" else "remove it and ") + f"set slurm.gpus_per_node to {count}"


def _count(text: str) -> int:
    """The GPUs in a list such as ``a100:2,v100:1`` or ``gpu:a100:4``. An item without a count means one."""
    counts = [re.search(r"(?:^|[:=])([0-9]{1,9})$", item) for item in text.split(",")]
    return sum(int(count[1]) if count else 1 for count in counts)
