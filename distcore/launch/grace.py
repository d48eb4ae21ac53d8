"""How long the ranks get between TERM and KILL."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from distcore.cluster.environment import PRIORITY_LOCAL, ClusterEnvironment
from distcore.launch.flags import seconds

DEFAULT_GRACE = 10.0
#: The variable in which a target passes on the seconds that its cluster allows between TERM and KILL.
CLUSTER_GRACE = "DISTCORE_CLUSTER_GRACE"
#: What schedulers allow, unless a site or a job has set something else.
_USUAL_CLUSTER_GRACE = 30.0
#: A cluster kills the job when its own time is up, so this limit matters only where there is none.
_LONGEST_SAVE = 600.0


class Grace(NamedTuple):
    """The seconds until KILL, in each case."""

    #: After a failure, or Ctrl-C.
    usual: float
    #: After the launcher itself was sent TERM or HUP.
    after_term: float
    #: After any signal, for as long as a save is under way.
    while_saving: float


def find_grace(flag: float | None, environment: ClusterEnvironment, environ: Mapping[str, str]) -> Grace:
    """``--grace`` holds in every case. Without it, the ranks get all the time that the cluster gives."""
    if flag is not None:
        return Grace(usual=flag, after_term=flag, while_saving=flag)
    after_term = DEFAULT_GRACE if environment.priority == PRIORITY_LOCAL else _USUAL_CLUSTER_GRACE
    with contextlib.suppress(ValueError):  # a batch script leaves it empty if its scheduler did not answer
        after_term = seconds(environ.get(CLUSTER_GRACE, ""))
    return Grace(usual=DEFAULT_GRACE, after_term=after_term, while_saving=max(after_term, _LONGEST_SAVE))
