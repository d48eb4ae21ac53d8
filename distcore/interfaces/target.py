"""What a plugin implements to send a job to a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from distcore.findings import Finding
from distcore.plan.resolved import Plan

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked job. Each of its nodes runs ``python`` with ``arguments``, and ``config`` in ``DISTCORE_CONFIG``."""

    #: ``--name``, or else the script's name in lower-case letters, digits and dashes.
    name: str
    #: Whether the user gave the name. A cluster that wants unique names may add to one that was derived.
    is_named: bool = True
    plan: Plan
    nodes: int
    #: None leaves the count to the node.
    procs_per_node: int | None
    #: ``-m distcore run``, the launcher's flags, the script and its arguments.
    arguments: tuple[str, ...]
    #: The resolved config as one line of ASCII JSON, without the targets' own sections.
    config: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Rendered:
    """A job in the cluster's own terms. A dry run prints ``text``, and ``submit`` sends that and nothing else."""

    text: str
    warnings: tuple[Finding, ...] = ()


class Target(ABC):
    """A cluster that ``distcore submit`` can send jobs to."""

    name: ClassVar[str]
    #: The model of the config section that has this target's name.
    Options: ClassVar[type[BaseModel] | None] = None

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def check(self, plan: Plan) -> Iterable[Finding]:
        """What this cluster cannot do with the plan. It runs whenever the config has this target's section."""
        return []

    @abstractmethod
    def render(self, job: Job) -> Rendered:
        """Write the job down, touching nothing. Raise ConfigError for what the cluster would refuse."""

    @abstractmethod
    def submit(self, rendered: Rendered) -> str:
        """Send it, and return the job's id. Raise SubmitError where the cluster does not take it."""

    @abstractmethod
    def wait(self, job_id: str) -> int:
        """Follow the job to its end, and return its exit code."""

    def commands(self, job_id: str) -> Mapping[str, str]:
        """The cluster's own commands for ``status``, ``logs`` and ``cancel``."""
        return {}
