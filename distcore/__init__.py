"""Describe a distributed training job once; check it, launch it, and get the framework's own objects."""

from typing import TYPE_CHECKING, Any

from distcore.api import check, get_environment, get_strategy
from distcore.batch import BatchConfig
from distcore.config import Config, Resources
from distcore.environment import (
    PRIORITY_LAUNCHER,
    PRIORITY_LOCAL,
    PRIORITY_MPI,
    PRIORITY_PLATFORM,
    PRIORITY_SCHEDULER,
    PRIORITY_VARIABLES,
    ClusterEnvironment,
    Node,
    Variables,
)
from distcore.errors import (
    ConfigError,
    DetectionError,
    DistcoreError,
    DistcoreWarning,
    LaunchError,
    PluginError,
    SubmitError,
)
from distcore.findings import Finding, did_you_mean
from distcore.format import Format, Translation
from distcore.hookspecs import hookimpl
from distcore.layout import Layout
from distcore.network import Route, free_port, route_to
from distcore.parallel import ParallelConfig
from distcore.plan import Plan
from distcore.rank import print_stack_on_request as _print_stack_on_request
from distcore.registry import VERSION as __version__
from distcore.secret import Secret, expand
from distcore.strategy import Process, Strategy
from distcore.target import Job, Rendered, Target
from distcore.values import as_boolean, as_integer, as_number

if TYPE_CHECKING:
    from distcore.options import Options
else:

    def __getattr__(name: str) -> Any:
        if name != "Options":
            raise AttributeError(f"module 'distcore' has no attribute {name!r}")
        from distcore.options import Options

        return Options


__all__ = [
    "PRIORITY_LAUNCHER",
    "PRIORITY_LOCAL",
    "PRIORITY_MPI",
    "PRIORITY_PLATFORM",
    "PRIORITY_SCHEDULER",
    "PRIORITY_VARIABLES",
    "BatchConfig",
    "ClusterEnvironment",
    "Config",
    "ConfigError",
    "DetectionError",
    "DistcoreError",
    "DistcoreWarning",
    "Finding",
    "Format",
    "Job",
    "LaunchError",
    "Layout",
    "Node",
    "Options",
    "ParallelConfig",
    "Plan",
    "PluginError",
    "Process",
    "Rendered",
    "Resources",
    "Route",
    "Secret",
    "Strategy",
    "SubmitError",
    "Target",
    "Translation",
    "Variables",
    "__version__",
    "as_boolean",
    "as_integer",
    "as_number",
    "check",
    "did_you_mean",
    "expand",
    "free_port",
    "get_environment",
    "get_strategy",
    "hookimpl",
    "route_to",
]

_print_stack_on_request()
