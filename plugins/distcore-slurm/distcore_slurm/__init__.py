"""Slurm detection and sbatch submission, for distcore."""

import distcore
from distcore_slurm.hostlist import expand_hostlist

__all__ = ["expand_hostlist"]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_slurm.environment import SlurmEnvironment

    return [SlurmEnvironment]


@distcore.hookimpl
def distcore_targets() -> list[type[distcore.Target]]:
    from distcore_slurm.target import SlurmTarget

    return [SlurmTarget]
