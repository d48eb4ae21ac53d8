"""The core's own environments, which it registers like any other plugin's."""

from distcore.cluster.builtin import DistcoreRun, Local, RankVariables, Torchrun
from distcore.cluster.environment import ClusterEnvironment
from distcore.interfaces.hookspecs import hookimpl


@hookimpl
def distcore_environments() -> list[type[ClusterEnvironment]]:
    return [DistcoreRun, Torchrun, RankVariables, Local]
