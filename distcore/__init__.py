"""Describe a distributed training job once; check it, launch it, and get the framework's own objects."""

from typing import TYPE_CHECKING

from distcore import _interrupt  # noqa: F401  (first, so that a Ctrl-C during these imports prints no traceback)
from distcore._pickled_names import add_pickled_names as _add_pickled_names
from distcore.api import check, get_environment
from distcore.cluster.environment import (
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
from distcore.cluster.network import Route, free_port, listening_address, route_to
from distcore.config.batch import BatchConfig
from distcore.config.job import Config, Resources
from distcore.config.parallel import ParallelConfig
from distcore.config.secret import Secret, expand
from distcore.config.values import as_boolean, as_integer, as_number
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
from distcore.interfaces.format import Format, Translation
from distcore.interfaces.hookspecs import hookimpl
from distcore.interfaces.lazy import lazy_exports, lazy_options
from distcore.interfaces.registry import VERSION as __version__
from distcore.interfaces.strategy import Process, Strategy
from distcore.interfaces.target import Job, JobReference, JobStatus, Rendered, Target
from distcore.plan.layout import Layout
from distcore.plan.resolved import Plan
from distcore.supervision.rank import print_stack_on_request as _print_stack_on_request

if TYPE_CHECKING:
    from distcore._backend_types import get_strategy
    from distcore.config.options import Options
    from distcore.interfaces.rehearsal import FileFunction, Framework, Rehearsal
    from distcore.interfaces.snapshot import Snapshot
    from distcore.jobs.handle import SubmittedJob, find_job
    from distcore.jobs.submission import submit
    from distcore.rehearsal.patching import after_import
    from distcore.supervision.watcher import ScriptWatcher
    from distcore.training.backend import Backend
    from distcore.training.batching.loaders import Loaders, StreamStandIn
    from distcore.training.checkpoint.exporting import Export
    from distcore.training.checkpoint.files import NewSave, OpenSave
    from distcore.training.checkpoint.side_channel import SideChannel
    from distcore.training.checkpoint.tensor_files import LazyTensor, TensorFile
    from distcore.training.engine import Engine
    from distcore.training.loop import Step
    from distcore.training.loss_scale import LossScale
    from distcore.training.losses import Mean
    from distcore.training.metrics import Metrics
    from distcore.training.micro_batches import MicroBatch
    from distcore.training.pickles import DataUnpickler
    from distcore.training.randomness import RandomGenerator
    from distcore.training.reductions.graph import GradientGraph
    from distcore.training.reductions.inspector import LossInspector
    from distcore.training.sums import sum_groups
    from distcore.training.updates import UpdateLog
    from distcore.training.workers import Workers
else:
    from distcore.api import get_strategy

    __getattr__ = lazy_exports(
        __name__,
        Options="config.options",
        ScriptWatcher="supervision.watcher",
        Snapshot="interfaces.snapshot",
        SubmittedJob="jobs.handle",
        find_job="jobs.handle",
        submit="jobs.submission",
        Backend="training.backend",
        DataUnpickler="training.pickles",
        Export="training.checkpoint.exporting",
        NewSave="training.checkpoint.files",
        OpenSave="training.checkpoint.files",
        SideChannel="training.checkpoint.side_channel",
        LazyTensor="training.checkpoint.tensor_files",
        TensorFile="training.checkpoint.tensor_files",
        LossScale="training.loss_scale",
        sum_groups="training.sums",
        Workers="training.workers",
        Mean="training.losses",
        Engine="training.engine",
        Metrics="training.metrics",
        MicroBatch="training.micro_batches",
        RandomGenerator="training.randomness",
        GradientGraph="training.reductions.graph",
        LossInspector="training.reductions.inspector",
        Loaders="training.batching.loaders",
        StreamStandIn="training.batching.loaders",
        Step="training.loop",
        FileFunction="interfaces.rehearsal",
        Framework="interfaces.rehearsal",
        Rehearsal="interfaces.rehearsal",
        after_import="rehearsal.patching",
        UpdateLog="training.updates",
    )


__all__ = [
    "PRIORITY_LAUNCHER",
    "PRIORITY_LOCAL",
    "PRIORITY_MPI",
    "PRIORITY_PLATFORM",
    "PRIORITY_SCHEDULER",
    "PRIORITY_VARIABLES",
    "Backend",
    "BatchConfig",
    "ClusterEnvironment",
    "Config",
    "ConfigError",
    "DataUnpickler",
    "DetectionError",
    "DistcoreError",
    "DistcoreWarning",
    "Engine",
    "Export",
    "FileFunction",
    "Finding",
    "Format",
    "Framework",
    "GradientGraph",
    "Job",
    "JobReference",
    "JobStatus",
    "LaunchError",
    "Layout",
    "LazyTensor",
    "Loaders",
    "LossInspector",
    "LossScale",
    "Mean",
    "Metrics",
    "MicroBatch",
    "NewSave",
    "Node",
    "OpenSave",
    "Options",
    "ParallelConfig",
    "Plan",
    "PluginError",
    "Process",
    "RandomGenerator",
    "Rehearsal",
    "Rendered",
    "Resources",
    "Route",
    "ScriptWatcher",
    "Secret",
    "SideChannel",
    "Snapshot",
    "Step",
    "Strategy",
    "StreamStandIn",
    "SubmitError",
    "SubmittedJob",
    "Target",
    "TensorFile",
    "Translation",
    "UpdateLog",
    "Variables",
    "Workers",
    "__version__",
    "after_import",
    "as_boolean",
    "as_integer",
    "as_number",
    "check",
    "did_you_mean",
    "expand",
    "find_job",
    "free_port",
    "get_environment",
    "get_strategy",
    "hookimpl",
    "lazy_exports",
    "lazy_options",
    "listening_address",
    "route_to",
    "submit",
    "sum_groups",
]

_add_pickled_names()
_print_stack_on_request()
