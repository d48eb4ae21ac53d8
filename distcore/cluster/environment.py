"""Where this process is running, according to its environment variables."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from distcore.cluster.devices import VISIBLE_DEVICE_VARIABLES, count_listed
from distcore.config.values import as_integer, shown
from distcore.errors import DetectionError, DistcoreWarning

PRIORITY_LAUNCHER = 500
PRIORITY_MPI = 400
PRIORITY_SCHEDULER = 300
PRIORITY_PLATFORM = 200
PRIORITY_VARIABLES = 100
PRIORITY_LOCAL = 0

#: The RANK convention, as torchrun spells it.
RANK_VARIABLES = {
    "global_rank": "RANK",
    "world_size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_world_size": "LOCAL_WORLD_SIZE",
    "node_rank": "GROUP_RANK",
    "num_nodes": "GROUP_WORLD_SIZE",
    "main_address": "MASTER_ADDR",
    "main_port": "MASTER_PORT",
}


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine of a job that ``distcore run`` starts."""

    #: The IP address at which the other nodes reach it.
    address: str
    #: The global ranks of its workers.
    ranks: range
    #: Free ports on it, as many as ``Strategy.spare_ports`` asked for.
    ports: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ClusterEnvironment:
    """This process's position in its job, read from environment variables. Unknown values are None.

    A subclass sets ``name`` and ``priority`` and implements ``detect``. The process is either a launched rank, or a
    shell, a batch script or a pod, whose ``creates_processes_externally`` is false and whose world size is 1.
    """

    #: The name that ``DISTCORE_ENVIRONMENT`` and messages use.
    name: ClassVar[str]
    #: If several environments are present, the highest priority wins; see the ``PRIORITY_*`` constants.
    priority: ClassVar[int] = PRIORITY_SCHEDULER

    #: Whether a launcher started this process as one of a job's ranks.
    creates_processes_externally: bool = True
    #: This worker's index in the job, from 0.
    global_rank: int | None = None
    #: The number of workers in the job.
    world_size: int = 1
    #: This worker's index on its node.
    local_rank: int | None = None
    #: The number of workers on this node.
    local_world_size: int | None = None
    #: This node's index in the job, from 0.
    node_rank: int | None = None
    #: The number of nodes in the job.
    num_nodes: int | None = None
    #: The host name or IP address at which the ranks meet.
    main_address: str | None = None
    #: The port at which the ranks meet.
    main_port: int | None = None
    #: ``worker``, or another role such as ``server`` or ``scheduler``.
    role: str = "worker"
    #: This process's index among those of its role.
    role_rank: int | None = None
    #: The cluster's or the launcher's name for the job.
    job_id: str | None = None
    #: How often the job has been restarted or requeued.
    restart_count: int = 0
    #: Which of the visible devices is this rank's; by default, its local rank.
    device_index: int | None = None
    #: The interface that the cluster wants its traffic on.
    network_interface: str | None = None
    #: How many workers the cluster expects ``distcore run`` to start on this node.
    procs_per_node: int | Literal["auto", "cpu", "gpu"] | None = None
    #: Whether nodes come and go, in which case ``distcore run`` hands the job to torchrun.
    elastic: bool = False
    #: Every node of the job. Only the environment that ``Strategy.processes`` is given has them.
    nodes: tuple[Node, ...] = ()
    #: For each attribute, the variable that it came from.
    sources: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.role == "worker" and self.world_size == 1:
            self._set_if_unknown(global_rank=0, local_rank=0, local_world_size=1)
        if self.role == "worker" and self.creates_processes_externally and self.local_world_size == self.world_size:
            self._set_if_unknown(node_rank=0, num_nodes=1, local_rank=self.global_rank)
        self._set_if_unknown(role_rank=self.global_rank, device_index=self.local_rank)
        for index, count in (
            ("global_rank", "world_size"),
            ("local_rank", "local_world_size"),
            ("node_rank", "num_nodes"),
        ):
            position = getattr(self, index)
            size = getattr(self, count)
            if position is not None and size is not None and not 0 <= position < size:
                raise DetectionError(
                    f"{self._with_source(index)} must be from 0 to one less than {self._with_source(count)}"
                )
        if self.role == "worker" and (self.local_world_size or 1) > self.world_size:
            raise DetectionError(
                f"{self._with_source('local_world_size')} must not exceed {self._with_source('world_size')}"
            )
        if self.role == "worker" and (self.local_rank or 0) >= self.world_size:
            raise DetectionError(
                f"{self._with_source('local_rank')} must be less than {self._with_source('world_size')}"
            )
        if self.main_port is not None and not 0 < self.main_port < 65536:
            raise DetectionError(f"{self._with_source('main_port')} must be a port from 1 to 65535")

    def _set_if_unknown(self, **defaults: int | None) -> None:
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def _with_source(self, attribute: str) -> str:
        return f"{self.sources.get(attribute, attribute)}={getattr(self, attribute)}"

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> ClusterEnvironment | None:
        """Read ``environ`` and nothing else. Return None if this environment is not present."""
        raise NotImplementedError

    @classmethod
    def detect_forced(cls, environ: Mapping[str, str]) -> ClusterEnvironment | None:
        """Like ``detect``, when the user has named this environment, so that fewer variables may be enough."""
        return cls.detect(environ)

    def launch_refusal(self) -> str | None:
        """Return why ``distcore run`` cannot start a node's workers from here, with the fix, or None if it can."""
        if self.priority >= PRIORITY_LAUNCHER:
            return f"a rank launcher ({self.name}) has already started this process; run the script itself under it"
        if not self.creates_processes_externally or self.local_world_size == 1:
            return None
        return (
            f"this process is rank {self.global_rank} of {self.world_size} ({self.name}) and is not known to be alone "
            "on its node, so each task would start a job of its own; start one task per node, or run the script "
            "itself. If the job has one task per node already, pass --nodes, --node-rank and --main-address"
        )

    def variables(self) -> dict[str, str]:
        """The known values in the RANK convention; empty unless this process is a worker of a launched job."""
        if not self.creates_processes_externally or self.role != "worker":
            return {}
        values = {variable: getattr(self, attribute) for attribute, variable in RANK_VARIABLES.items()}
        return {variable: str(value) for variable, value in values.items() if value is not None}


class Variables:
    """Reads variables for a ``detect`` method, and notes in ``sources`` which one each attribute came from."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        #: For each attribute that has been read, the variable that it came from.
        self.sources: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return bool(self._environ.get(name, "").strip())

    def complete(self, *names: str) -> bool:
        """Whether all of ``names`` are set. It warns if only some are."""
        present = [name for name in names if name in self]
        missing = [name for name in names if name not in self]
        if present and missing:
            message = f"ignoring {', '.join(present)} without {', '.join(missing)}; set all of them, or none"
            warnings.warn(message, DistcoreWarning, stacklevel=2)
        return not missing

    def text(self, attribute: str, *names: str) -> str | None:
        """Read the first of ``names`` that is set and not blank, and note it as the source of ``attribute``."""
        for name in names:
            if name in self:
                self.sources[attribute] = name
                return self._environ[name].strip()
        return None

    def visible_devices(self, attribute: str) -> int | None:
        """How many devices a variable such as ``CUDA_VISIBLE_DEVICES`` shows this process, or None if none is set."""
        devices = self.text(attribute, *(name for names in VISIBLE_DEVICE_VARIABLES.values() for name in names))
        return None if devices is None else count_listed(devices)

    def integer(self, attribute: str, *names: str, minimum: int = 0) -> int | None:
        """Read an integer from the first of ``names`` that is set. One below ``minimum`` is a DetectionError."""
        text = self.text(attribute, *names)
        if text is None:
            return None
        try:
            number = as_integer(text)
            if number >= minimum:
                return number
        except ValueError:
            pass
        name = self.sources[attribute]
        raise DetectionError(f"{name} must be an integer of at least {minimum}, not {shown(text)}; fix or unset it")
