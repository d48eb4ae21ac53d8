"""A rank that mpirun started."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

import distcore
from distcore_mpi import openmpi

_OPEN_MPI = {
    "global_rank": "OMPI_COMM_WORLD_RANK",
    "world_size": "OMPI_COMM_WORLD_SIZE",
    "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
    "local_world_size": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
_HYDRA = {
    "global_rank": "PMI_RANK",
    "world_size": "PMI_SIZE",
    "local_rank": "MPI_LOCALRANKID",
    "local_world_size": "MPI_LOCALNRANKS",
}
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
# Below the kernel's range for outgoing connections.
_PORTS = range(15000, 29000)
_DEFAULT_PORT = 29500


class MPIEnvironment(distcore.ClusterEnvironment):
    """A rank of Open MPI's mpirun, or of MPICH's (Hydra)."""

    name = "mpi"
    priority = distcore.PRIORITY_MPI

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> MPIEnvironment | None:
        variables = distcore.Variables(environ)
        # srun --mpi=pmi2 sets PMI_RANK too. Such a rank is Slurm's, whose own variables say more.
        if "SLURM_STEP_ID" in variables and "MPI_LOCALRANKID" not in variables:
            return cls._read(environ, _OPEN_MPI)
        return cls.detect_forced(environ)

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> MPIEnvironment | None:
        return cls._read(environ, _OPEN_MPI) or cls._read(environ, _HYDRA)

    @classmethod
    def _read(cls, environ: Mapping[str, str], names: Mapping[str, str]) -> MPIEnvironment | None:
        variables = distcore.Variables(environ)
        if not variables.complete(names["global_rank"], names["world_size"]):
            return None
        world_size = variables.integer("world_size", names["world_size"], minimum=1) or 1
        local_world_size = variables.integer("local_world_size", names["local_world_size"], minimum=1)
        is_one_node = world_size in (1, local_world_size)
        if is_one_node:
            node_rank, num_nodes = None, None
        elif names is _OPEN_MPI:
            node_rank, num_nodes = openmpi.read_node(environ, variables, world_size)
        else:
            node_rank, num_nodes = _hydra_node(variables)
        address = variables.text("main_address", "MASTER_ADDR")
        if address is None and (is_one_node or num_nodes == 1):
            address = "127.0.0.1"
        elif address is None and names is _OPEN_MPI:
            address = (
                _first_slurm_host(variables, "SLURM_JOB_NODELIST")
                or openmpi.first_remote_host(environ, variables)
                or openmpi.address_of_mpirun(environ, variables)
            )
        elif address is None:
            address = _first_slurm_host(variables, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
        port = variables.integer("main_port", "MASTER_PORT", minimum=1) or _port_of_job(variables, names)
        return cls(
            global_rank=variables.integer("global_rank", names["global_rank"]),
            world_size=world_size,
            local_rank=variables.integer("local_rank", names["local_rank"]),
            local_world_size=local_world_size,
            node_rank=node_rank,
            num_nodes=num_nodes,
            main_address=address,
            # Where the address is left to the platform around us, so is the port.
            main_port=port or (_DEFAULT_PORT if address else None),
            device_index=0 if _sees_one_device(variables) else None,
            sources=variables.sources,
        )

    def launch_refusal(self) -> str | None:
        if self.local_world_size == 1 and self.num_nodes in (None, self.world_size):
            return None
        return (
            f"this process is rank {self.global_rank} of {self.world_size} under mpirun, and ranks share a node, so "
            "each would start a job of its own; have mpirun start the script itself, or one rank on each node "
            "(Open MPI: --map-by ppr:1:node; MPICH: -ppn 1)"
        )


def _hydra_node(variables: distcore.Variables) -> tuple[int | None, int | None]:
    """Hydra tells neither. But in Slurm it starts a step with one proxy on each node, and a rank inherits its own."""
    if "SLURM_PTY_PORT" in variables:  # mpirun passes on the variables of the shell's step, over the proxies'
        return None, None
    nodes = variables.integer("num_nodes", "SLURM_STEP_NUM_NODES", minimum=1)
    if nodes is None or nodes == 1:
        variables.sources.pop("num_nodes", None)
        return None, None
    return variables.integer("node_rank", "SLURM_NODEID"), nodes


def _first_slurm_host(variables: distcore.Variables, *names: str) -> str | None:
    """Slurm's names go before Open MPI's addresses, of which a node with several interfaces gives several."""
    hostlist = variables.text("main_address", *names)
    return hostlist and re.sub(r"\[([0-9]{1,20})(?:[-,][-,0-9]*)?\]", r"\1", hostlist).partition(",")[0]


def _port_of_job(variables: distcore.Variables, names: Mapping[str, str]) -> int | None:
    """One that every rank works out alike, and that another job on the same host is unlikely to."""
    if names is _OPEN_MPI:  # its ranks on different nodes are in different Slurm steps
        parts = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID"]
    else:
        parts = ["SLURM_STEP_ID", "SLURM_JOB_ID"]
    identity = " ".join(filter(None, [variables.text("main_port", name) for name in reversed(parts)]))
    return _PORTS[zlib.crc32(identity.encode(errors="replace")) % len(_PORTS)] if identity else None


def _sees_one_device(variables: distcore.Variables) -> bool:
    """As where a wrapper script gives each rank its own."""
    devices = variables.text("device_index", *_VISIBLE_DEVICES)
    if devices is None or "," in devices or devices in ("-1", "NoDevFiles"):
        variables.sources.pop("device_index", None)
        return False
    return True
