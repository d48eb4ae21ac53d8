"""A task of a Slurm step, or a shell in an allocation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore
from distcore_slurm.hostlist import hosts_in, task_counts

#: The batch, extern and interactive steps hold shells, and have the highest 32-bit ids. Slurm 26.05 prints them signed.
_SPECIAL_STEPS = 16
#: Under mpirun, the step's variables describe its daemons and not its ranks.
_SIGNS_OF_MPIRUN = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
# Below the kernel's range for outgoing connections. The count is prime, so that many jobs in a row all differ.
_PORTS = range(15000, 15000 + 13999)
_PORTS_PER_JOB = 101


class SlurmEnvironment(distcore.ClusterEnvironment):
    """A task that srun started, which is a rank; or a batch script or an interactive shell, which is not."""

    name = "slurm"
    priority = distcore.PRIORITY_SCHEDULER

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> SlurmEnvironment | None:
        return cls._read(environ, trusts_step=not any(environ.get(name) for name in _SIGNS_OF_MPIRUN))

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> SlurmEnvironment | None:
        return cls._read(environ, trusts_step=True)

    @classmethod
    def _read(cls, environ: Mapping[str, str], trusts_step: bool) -> SlurmEnvironment | None:
        variables = distcore.Variables(environ)
        job = variables.integer("job_id", "SLURM_JOB_ID", "SLURM_JOBID")
        step = _step_id(environ) if trusts_step else None
        if job is None:
            variables.complete("SLURM_JOB_ID", "SLURM_STEP_ID")
            return None
        size = "SLURM_STEP_NUM_TASKS"
        if step is not None and variables.complete("SLURM_PROCID", size, _step_variable(environ)):
            values = _read_step(environ, variables)
        else:
            step = None
            values = _read_allocation(variables)
        values["main_address"] = variables.text("main_address", "MASTER_ADDR") or values["main_address"]
        port = variables.integer("main_port", "MASTER_PORT", minimum=1)
        if port is None:
            port = _PORTS[(job * _PORTS_PER_JOB + (0 if step is None else step + 1)) % len(_PORTS)]
            variables.sources["main_port"] = variables.sources["job_id"] if step is None else _step_variable(environ)
        return cls(
            job_id=str(job),
            main_port=port,
            restart_count=variables.integer("restart_count", "SLURM_RESTART_COUNT") or 0,
            **values,
            **_read_devices(environ, variables),
            sources=variables.sources,
        )

    def launch_refusal(self) -> str | None:
        if not self.creates_processes_externally and (self.num_nodes or 1) > 1:
            return (
                f"Slurm job {self.job_id} has {self.num_nodes} nodes, and this shell is only one process; put "
                "`srun --ntasks-per-node=1` in front of `distcore run`, or pass --nodes 1 to use this machine alone"
            )
        if self.local_world_size == 1 and self.num_nodes in (None, self.world_size):
            return None
        return (
            f"this process is task {self.global_rank} of {self.world_size} in a Slurm step whose tasks share a node, "
            "so each would start a job of its own; use `srun --ntasks-per-node=1 distcore run`, or have srun start the "
            "script itself"
        )


def _step_variable(environ: Mapping[str, str]) -> str:
    return "SLURM_STEPID" if "SLURM_STEPID" in environ and "SLURM_STEP_ID" not in environ else "SLURM_STEP_ID"


def _step_id(environ: Mapping[str, str]) -> int | None:
    """None unless srun started this process. A batch script's body has SLURM_PROCID too, but no step."""
    step = distcore.Variables(environ).integer("step", _step_variable(environ), minimum=-_SPECIAL_STEPS)
    is_ordinary = step is not None and 0 <= step < 2**32 - _SPECIAL_STEPS
    return step if is_ordinary and not _is_inherited_step(environ) else None


def _is_inherited_step(environ: Mapping[str, str]) -> bool:
    """Whether this is the body of a script that a task submitted, since sbatch passes that task's variables on."""
    per_node = environ.get("SLURM_TASKS_PER_NODE")
    return (
        environ.get("ENVIRONMENT") == "BATCH"
        and per_node is not None
        and per_node != environ.get("SLURM_STEP_TASKS_PER_NODE", per_node)  # srun sets both to the same value
        and environ.get("SLURM_SUBMIT_HOST", "").partition(".")[0]
        in hosts_in(environ.get("SLURM_STEP_NODELIST", ""), "SLURM_STEP_NODELIST")
    )


def _read_step(environ: Mapping[str, str], variables: distcore.Variables) -> dict[str, Any]:
    """Read only the step's own variables. The job's, such as SLURM_NTASKS_PER_NODE, may not apply to this step."""
    world_size = variables.integer("world_size", "SLURM_STEP_NUM_TASKS", minimum=1)
    num_nodes = variables.integer("num_nodes", "SLURM_STEP_NUM_NODES", minimum=1)
    node_rank = variables.integer("node_rank", "SLURM_NODEID")
    local_world_size = None
    per_node = "SLURM_STEP_TASKS_PER_NODE"
    text = variables.text("local_world_size", per_node)
    if text:
        counts = task_counts(text, per_node)
        if sum(counts) != world_size or len(counts) != (num_nodes or len(counts)):
            raise distcore.DetectionError(
                f"{per_node} has {sum(counts)} tasks on {len(counts)} node(s), but SLURM_STEP_NUM_TASKS={world_size} "
                f"and SLURM_STEP_NUM_NODES={num_nodes}; leave these variables as srun set them"
            )
        num_nodes = len(counts)
        variables.sources.setdefault("num_nodes", per_node)
        local_world_size = counts[node_rank] if node_rank is not None and node_rank < num_nodes else None
    # With --distribution=arbitrary, rank 0 may be on any node, and no variable says which.
    is_first_unknown = environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary") and num_nodes != 1
    return {
        "creates_processes_externally": world_size != 1 or "SLURM_PTY_PORT" not in variables,
        "global_rank": variables.integer("global_rank", "SLURM_PROCID"),
        "world_size": world_size,
        "local_rank": variables.integer("local_rank", "SLURM_LOCALID"),
        "local_world_size": local_world_size,
        "node_rank": node_rank,
        "num_nodes": num_nodes,
        "main_address": None if is_first_unknown else _first_host(variables, "SLURM_STEP_NODELIST"),
    }


def _read_allocation(variables: distcore.Variables) -> dict[str, Any]:
    return {
        "creates_processes_externally": False,
        "node_rank": variables.integer("node_rank", "SLURM_NODEID"),  # salloc's shell is on none of the nodes
        "num_nodes": variables.integer("num_nodes", "SLURM_JOB_NUM_NODES", "SLURM_NNODES", minimum=1),
        "main_address": _first_host(variables, "SLURM_JOB_NODELIST", "SLURM_NODELIST"),
    }


def _first_host(variables: distcore.Variables, *names: str) -> str | None:
    hostlist = variables.text("main_address", *names)
    if hostlist is None:
        return None
    name = variables.sources["main_address"]
    host = next(hosts_in(hostlist, name), None)
    if host is None:
        raise distcore.DetectionError(f"{name} names no host; leave it as Slurm set it")
    return host


def _read_devices(environ: Mapping[str, str], variables: distcore.Variables) -> dict[str, Any]:
    visible = variables.visible_devices("device_index")
    name = variables.sources.pop("device_index", "")
    values = {}
    # A task that was given devices of its own sees only those, counted from 0.
    if visible == 1 or (visible and str(visible) == environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]):
        values["device_index"] = 0
        variables.sources["device_index"] = name
    if visible and "SLURM_GPUS_ON_NODE" in variables:
        values["procs_per_node"] = visible
        variables.sources["procs_per_node"] = name
    return values
