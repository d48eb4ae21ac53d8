"""The values that the launcher's parts pass to each other."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distcore.cluster.environment import Node
    from distcore.launch.nodes.link import Link


@dataclass(frozen=True, kw_only=True)
class Script:
    """What the user asked to run."""

    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False
    is_python: bool = True


@dataclass(frozen=True, kw_only=True)
class Command:
    """One process to start."""

    #: "rank 3" or "server 0": unique in the job.
    name: str
    is_worker: bool
    argv: Sequence[str]
    env: Mapping[str, str]
    #: Set where ``argv`` is the user's Python script, which a preloaded process runs without ``exec``.
    script: Script | None = None
    takes_stdin: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    grace: float
    join_timeout: float
    max_restarts: int
    prefix: bool
    log_dir: str | None
    preload: Sequence[str]
    #: The exit code of a job that ``should_stop()`` ended, by which a batch script knows to requeue it.
    stopped_code: int
    #: Run the plugins' hooks of these names.
    before_fork: Callable[[], None]
    after_fork: Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Why a job ended. It travels between nodes as JSON."""

    name: str
    host: str
    #: The launcher's own exit code.
    code: int
    reason: str
    stderr: str = ""

    def __str__(self) -> str:
        tail = "".join(f"\n  | {line}" for line in self.stderr.splitlines())
        return f"{self.name} on {self.host} {self.reason}" + (f"; its last lines of stderr:{tail}" if tail else "")


@dataclass(frozen=True, kw_only=True)
class Roster:
    """Who is in the job."""

    nodes: tuple[Node, ...]
    main_address: str
    job_id: str
    #: On the main node, one to each other node; elsewhere, the one to the main node.
    links: Sequence[Link] = ()


def new_job_id() -> str:
    return os.urandom(6).hex()


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"
