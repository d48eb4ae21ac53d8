"""A rank that an MPI launcher started."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace

import distcore
from distcore_mpi import openmpi
from distcore_mpi.launchers import FLUX, HYDRA, JSRUN, MVAPICH, OPEN_MPI, PALS, Launcher

# Below the kernel's range for outgoing connections.
_PORTS = range(15000, 29000)
_DEFAULT_PORT = 29500
#: Slurm's batch and interactive steps, which hold shells, have negative ids, or ids from here up.
_FIRST_SHELL_STEP = 0xFFFFFFF0


class MPIEnvironment(distcore.ClusterEnvironment):
    """A rank of an MPI launcher: Open MPI's, MPICH's, MVAPICH's, or Cray's PALS."""

    name = "mpi"
    priority = distcore.PRIORITY_MPI

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> MPIEnvironment | None:
        # srun's MPI plugins set the PMI and PALS variables too. Such a rank is Slurm's, whose own variables say more.
        return cls._read_first(environ, reads_pmi=not _is_in_slurm_step(environ))

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> MPIEnvironment | None:
        return cls._read_first(environ, reads_pmi=True)

    @classmethod
    def _read_first(cls, environ: Mapping[str, str], reads_pmi: bool) -> MPIEnvironment | None:
        variables = distcore.Variables(environ)
        is_hydra = "MPI_LOCALRANKID" in variables
        launchers = (OPEN_MPI, MVAPICH, HYDRA) if is_hydra else (OPEN_MPI, MVAPICH)
        for launcher in launchers:
            if variables.complete(launcher.rank, launcher.size):
                return cls._read(environ, launcher)
        if is_hydra or not reads_pmi:
            return None
        if PALS.rank in variables and PALS.size in variables:
            return cls._read(environ, PALS)
        # With RANK as well, a wrapper or another launcher has numbered the ranks itself.
        if PALS.rank in variables and "WORLD_SIZE" in variables and "RANK" not in variables:
            return cls._read(environ, replace(PALS, size="WORLD_SIZE"))
        return cls._read(environ, HYDRA) if variables.complete(HYDRA.rank, HYDRA.size) else None

    @classmethod
    def _read(cls, environ: Mapping[str, str], launcher: Launcher) -> MPIEnvironment:
        variables = distcore.Variables(environ)
        world_size = variables.integer("world_size", launcher.size, minimum=1) or 1
        local_world_size = variables.integer("local_world_size", *launcher.local_size, minimum=1)
        is_one_node = world_size in (1, local_world_size)
        if is_one_node:
            node_rank = None
            num_nodes = None
        elif launcher is OPEN_MPI:
            node_rank, num_nodes = openmpi.read_node(environ, variables, world_size)
        elif launcher is HYDRA:
            node_rank, num_nodes = _hydra_node(variables)
        else:
            node_rank = variables.integer("node_rank", *launcher.node_rank)
            num_nodes = variables.integer("num_nodes", *launcher.num_nodes, minimum=1)
            local_world_size = local_world_size or {1: world_size, world_size: 1}.get(num_nodes or 0)
        address = variables.text("main_address", "MASTER_ADDR")
        if address is None and (is_one_node or num_nodes == 1):
            address = "127.0.0.1"
        elif address is None and launcher is OPEN_MPI:
            address = (
                _first_slurm_host(variables, "SLURM_JOB_NODELIST")
                or openmpi.first_remote_host(environ, variables)
                or openmpi.address_of_mpirun(environ, variables)
            )
        elif address is None and launcher is HYDRA:
            address = _first_slurm_host(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
        port = variables.integer("main_port", "MASTER_PORT", minimum=1) or _port_of_job(variables, launcher)
        # A wrapper script may have given each rank a device of its own, which is then device 0.
        has_one_device = variables.visible_devices("device_index") == 1
        if not has_one_device:
            variables.sources.pop("device_index", None)
        return cls(
            global_rank=variables.integer("global_rank", launcher.rank),
            world_size=world_size,
            local_rank=variables.integer("local_rank", *launcher.local_rank),
            local_world_size=local_world_size,
            node_rank=node_rank,
            num_nodes=num_nodes,
            main_address=address,
            # Where the surrounding platform is to supply the address, it supplies the port too.
            main_port=port or (_DEFAULT_PORT if address else None),
            device_index=0 if has_one_device else None,
            sources=variables.sources,
        )

    def launch_refusal(self) -> str | None:
        if self.local_world_size == 1 and self.num_nodes in (None, self.world_size):
            return None
        return (
            f"this process is rank {self.global_rank} of {self.world_size} under mpirun, and ranks share a node, so "
            "each would start a job of its own; have mpirun start the script itself, or one rank on each node "
            "(Open MPI: --map-by ppr:1:node; MPICH and PALS: -ppn 1)"
        )


class SchedulerTask(MPIEnvironment):
    """A task of LSF's jsrun or of Flux. Its low priority lets that scheduler's own plugin come first."""

    name = "mpi-task"
    priority = distcore.PRIORITY_SCHEDULER - 10

    @classmethod
    def _read_first(cls, environ: Mapping[str, str], reads_pmi: bool) -> MPIEnvironment | None:
        variables = distcore.Variables(environ)
        for launcher in (JSRUN, FLUX):
            if variables.complete(launcher.rank, launcher.size):
                return cls._read(environ, launcher)
        if PALS.rank in variables and PALS.size not in variables and "WORLD_SIZE" not in variables:
            _require_lone_pals_rank(variables)
        return None


def _is_in_slurm_step(environ: Mapping[str, str]) -> bool:
    step = environ.get("SLURM_STEP_ID", "").strip()
    return bool(re.fullmatch("[0-9]{1,10}", step)) and int(step) < _FIRST_SHELL_STEP


def _require_lone_pals_rank(variables: distcore.Variables) -> None:
    """Rank 0 cannot tell whether it is alone. Any other rank raises, and mpiexec then ends the whole job."""
    rank = variables.integer("global_rank", PALS.rank)
    if rank or variables.integer("local_world_size", *PALS.local_size) not in (None, 1):
        raise distcore.DetectionError(
            f"{PALS.rank}={rank} shows a job of several ranks, and PALS does not say how many; "
            "pass that number in WORLD_SIZE, as in: mpiexec -n 8 --env WORLD_SIZE=8 --env MASTER_ADDR=FIRST_HOST"
        )


def _hydra_node(variables: distcore.Variables) -> tuple[int | None, int | None]:
    """This node's index and the number of nodes, from the Slurm step in which Hydra starts one proxy on each node."""
    if "SLURM_PTY_PORT" in variables:  # the variables of the interactive shell's step have replaced the proxies'
        return None, None
    nodes = variables.integer("num_nodes", "SLURM_STEP_NUM_NODES", minimum=1)
    if nodes is None or nodes == 1:
        variables.sources.pop("num_nodes", None)
        return None, None
    return variables.integer("node_rank", "SLURM_NODEID"), nodes


def _first_slurm_host(variables: distcore.Variables, *names: str) -> str | None:
    """Slurm's host name is preferred, since Open MPI lists an address for each of a node's interfaces."""
    hostlist = variables.text("main_address", *names)
    return hostlist and re.sub(r"\[([0-9]{1,20})(?:[-,][-,0-9]*)?\]", r"\1", hostlist).partition(",")[0]


def _port_of_job(variables: distcore.Variables, launcher: Launcher) -> int | None:
    """A port that every rank works out by itself, and that another job on the same host is unlikely to choose."""
    identity = " ".join(filter(None, [variables.text("main_port", name) for name in launcher.job]))
    return _PORTS[zlib.crc32(identity.encode(errors="replace")) % len(_PORTS)] if identity else None
