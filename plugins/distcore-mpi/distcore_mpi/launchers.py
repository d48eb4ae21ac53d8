"""The variables in which each MPI launcher tells a process its position."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """The names of one launcher's variables."""

    rank: str
    size: str
    #: Of several names, the first that is set is used.
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...] = ()
    node_rank: tuple[str, ...] = ()
    num_nodes: tuple[str, ...] = ()
    #: Variables that are the same on every rank of a job, and differ between jobs.
    job: tuple[str, ...] = ("SLURM_JOB_ID",)


OPEN_MPI = Launcher(
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank=("OMPI_COMM_WORLD_LOCAL_RANK",),
    local_size=("OMPI_COMM_WORLD_LOCAL_SIZE",),
    # Its ranks on different nodes are in different Slurm steps.
    job=("SLURM_JOB_ID", "OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE"),
)
MVAPICH = Launcher(
    rank="MV2_COMM_WORLD_RANK",
    size="MV2_COMM_WORLD_SIZE",
    local_rank=("MV2_COMM_WORLD_LOCAL_RANK",),
    local_size=("MV2_COMM_WORLD_LOCAL_SIZE",),
)
#: MPICH's and Intel MPI's mpirun, and any other launcher that sets the PMI variables.
HYDRA = Launcher(
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_rank=("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
    local_size=("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
#: LSF's launcher.
JSRUN = Launcher(
    rank="JSM_NAMESPACE_RANK",
    size="JSM_NAMESPACE_SIZE",
    local_rank=("JSM_NAMESPACE_LOCAL_RANK",),
    local_size=("JSM_NAMESPACE_LOCAL_SIZE",),
    job=("LSB_JOBID",),
)
FLUX = Launcher(
    rank="FLUX_TASK_RANK",
    size="FLUX_JOB_SIZE",
    local_rank=("FLUX_TASK_LOCAL_ID",),
    num_nodes=("FLUX_JOB_NNODES",),
    job=("FLUX_JOB_ID",),
)
#: Cray's mpiexec. It has no variable of its own for the number of ranks, and sets PMI_SIZE only on some systems.
PALS = Launcher(
    rank="PALS_RANKID",
    size="PMI_SIZE",
    local_rank=("PALS_LOCAL_RANKID", "PMI_LOCAL_RANK"),
    local_size=("PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"),
    node_rank=("PALS_NODEID",),
    job=("PBS_JOBID", "PALS_APID"),
)
