"""Detection of MPI launchers, for distcore."""

import distcore

__all__: list[str] = []


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_mpi.environment import MPIEnvironment, SchedulerTask

    return [MPIEnvironment, SchedulerTask]
