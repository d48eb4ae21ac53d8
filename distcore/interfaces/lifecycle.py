"""Helpers for the core's own part of a Strategy's ``setup()`` and ``teardown()``."""

from __future__ import annotations

import functools
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from distcore.cluster.environment import ClusterEnvironment
from distcore.errors import DistcoreWarning, LaunchError
from distcore.plan.resolved import Plan


def wrap_outermost_call(name: str, method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Run ``method`` inside ``wrapper``, except when a subclass's override calls it through ``super()``."""

    @functools.wraps(method)
    def wrapped(self: object, *arguments: object, **keywords: object) -> Any:
        call = functools.partial(method, self, *arguments, **keywords)
        return wrapper(self, call) if getattr(type(self), name) is wrapped else call()

    return wrapped


def require_single_process_job(plan: Plan, environment: ClusterEnvironment) -> None:
    """For a process that nothing has launched as a rank: refuse a job of several, and warn of idle nodes."""
    resources = plan.resources
    nodes = f"--nodes {resources.nodes} " if (resources.nodes or 1) > 1 else ""
    script = shlex.join(sys.argv) if sys.argv[0] not in ("", "-", "-c") else "SCRIPT"
    if plan.world_size > 1:
        raise LaunchError(
            f"the config asks for {plan.world_size} ranks, but nothing started them; "
            f"start the job with: distcore run {nodes}-n {resources.procs_per_node} {script}"
        )
    if (environment.num_nodes or 1) > 1:
        message = f"{environment.name} gives this job {environment.num_nodes} nodes, but this process trains alone"
        warnings.warn(f"{message}; on each node, use: distcore run {script}", DistcoreWarning, stacklevel=4)


def replace_environ(environ: Mapping[str, str]) -> None:
    """Make ``os.environ`` equal to ``environ``, without a moment in which a variable that stays is unset."""
    for name in os.environ.keys() - environ.keys():
        del os.environ[name]
    os.environ.update(environ)
