"""The values that the launcher's parts pass to each other.

Here and in the rest of the launcher, values are named tuples: each frozen dataclass adds a millisecond to every launch.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from distcore.launch.connection import Connection
from distcore.launch.grace import Grace

#: The exit code of a job that ``--hang-timeout`` ended. The ``timeout`` program uses the same.
HANG_EXIT_CODE = 124


class Script(NamedTuple):
    """What the user asked to run."""

    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False
    is_python: bool = True


class Command(NamedTuple):
    """One process to start."""

    #: "rank 3" or "server 0": unique in the job.
    name: str
    is_worker: bool
    argv: Sequence[str]
    env: Mapping[str, str]
    #: The user's Python script, if ``argv`` runs it. With ``--preload``, the fork runs it without ``exec``.
    script: Script | None = None
    takes_stdin: bool = False
    #: The signals that the process ignores from its start.
    ignored_signals: Collection[int] = ()
    #: The streams (1 and 2) that go only to the process's log file.
    hidden_streams: Collection[int] = ()


class Settings(NamedTuple):
    """The launcher's flags, and what follows from its environment."""

    grace: Grace
    join_timeout: float
    max_restarts: int
    hang_timeout: float | None
    collective_timeout: float | None
    prefix: bool
    log_dir: str | None
    #: For a worker's local rank, which of its streams go only to its log file.
    hidden_streams: Callable[[int], Collection[int]]
    role_name: str
    preload: Sequence[str]
    #: The exit code of a job that ``should_stop()`` ended, which tells a batch script to requeue it.
    stopped_code: int
    #: The exit code of a job that lost a node or a launcher, if that is to be told from the script's own failure.
    node_lost_code: int
    #: Whether the launchers of all nodes write to one log, as under a scheduler.
    shares_log: bool
    #: Run the plugins' hooks of these names.
    before_fork: Callable[[], None]
    after_fork: Callable[[], None]


class Attempt(NamedTuple):
    """One start of the job's processes. Each restart gets new ports."""

    number: int = 0
    main_port: int | None = None
    #: For each node, the ports that the backend asked for.
    spare_ports: Sequence[Sequence[int]] = ((),)


class NodeJob(NamedTuple):
    """This node's share of a job."""

    commands: Callable[[Attempt], Sequence[Command]]
    settings: Settings
    #: A private folder, which is removed when the job ends.
    directory: str
    first_attempt: Attempt = Attempt()
    node_rank: int = 0
    #: The main node has a connection to every other node. The others have only their connection to it.
    connections: Sequence[Connection] = ()


class Failure(NamedTuple):
    """Why an attempt ended. It is sent to the other nodes as JSON."""

    name: str
    host: str
    #: The launcher's own exit code.
    code: int
    reason: str
    stderr: str = ""
    #: The traceback of an exception that the process was handling when it ended.
    exception: str = ""
    #: True if another rank's failure cannot have caused it, as with a hang or the kernel's SIGKILL.
    is_root_cause: bool = False
    #: True if a whole node, or its launcher, has gone.
    is_lost_node: bool = False

    def __str__(self) -> str:
        title = "; the exception that it was handling:" if self.exception else "; its last lines of stderr:"
        quoted = "".join(f"\n  | {line}" for line in (self.exception or self.stderr).splitlines())
        where = f" on {self.host}" if self.host else ""
        return f"{self.name}{where} {self.reason}" + (title + quoted if quoted else "")


def new_job_id() -> str:
    return os.urandom(6).hex()


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in tuple(signal.Signals) else f"signal {number}"
