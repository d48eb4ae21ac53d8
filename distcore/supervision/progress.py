"""What a rank and its launcher exchange through the job's private folder.

A rank overwrites one small record at every step, and the launcher reads it twice a second. That costs the rank
microseconds, wakes nobody, and stays readable when the rank is frozen. Times are ``time.monotonic()``, which all
processes of a host share.
"""

from __future__ import annotations

import enum
import functools
import os
import re
import signal
import struct
from typing import Literal, NamedTuple

#: The named pipe on which the launcher receives events from all of its processes.
EVENTS_FILE = "events"
#: Exists once the launcher has been sent TERM or USR1.
STOP_FILE = "stop"
#: What the launcher can ask of a rank's monitor thread.
REQUEST_STACK = b"s"
REQUEST_EXIT = b"x"
#: Makes a rank that cannot run Python write its stack. A process that has no handler for it ignores it.
DUMP_SIGNAL = signal.SIGURG
#: The signals with which a scheduler asks a job to stop.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

#: What a rank can tell its launcher through the named pipe.
Event = Literal[
    "joining", "joined", "reporting", "stopping", "failing", "recovered", "exiting", "cannot exit", "spent", "invalid"
]


class RankFiles(NamedTuple):
    """The paths of one process's files."""

    progress: str
    requests: str
    stack: str
    stack_dump: str
    exception: str

    @classmethod
    def of(cls, directory: str, name: str) -> RankFiles:
        return cls(*(os.path.join(directory, f"{name}.{suffix}") for suffix in cls._fields))


class Phase(enum.IntEnum):
    """Where a rank is in its life."""

    JOINING = 0
    TRAINING = 1
    #: In an activity that every rank enters, such as the Engine's saving.
    IN_SHARED_ACTIVITY = 2
    #: In an activity that the other ranks may know nothing of.
    IN_OWN_ACTIVITY = 3
    #: It has left an activity, and reported nothing since.
    AFTER_ACTIVITY = 4
    #: After ``teardown()``.
    LEFT = 5


class Progress(NamedTuple):
    """The part of the record that the training thread writes. A step of -1 means that none was reported."""

    updated_at: float
    reports: int
    step: int
    phase: int
    #: When the first step ended, or 0.
    first_step_at: float
    #: The number of that step, or 0 if steps were counted from the start of this process.
    first_step: int
    activity: bytes
    #: Whether a ``ScriptWatcher`` writes the record, since the script reports nothing itself.
    is_inferred: bool = False


class Samples(NamedTuple):
    """The part of the record that the monitor thread writes, from its samples of the training thread."""

    pid: int
    monitor_thread_id: int
    taken: int
    waiting: int
    #: When the rank was last seen in a debugger, and in a compiler.
    debugging_at: float
    compiling_at: float
    is_handling_exception: bool


PROGRESS = struct.Struct("=dqqqdq40s?")
SAMPLES = struct.Struct("=qqqqdd?")


@functools.lru_cache(maxsize=4096)
def is_collective(function: str) -> bool:
    """Whether a function has one of the names that all frameworks give their collectives."""
    return bool(re.fullmatch(r"(all_?reduce|all_?gather|reduce_scatter|all_?to_?all)\w*|barrier|broadcast", function))


def read_record(path: str) -> tuple[Progress, Samples] | None:
    """None until the rank has called ``setup()`` or reported progress."""
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(PROGRESS.size + SAMPLES.size)
    except OSError:
        return None
    if len(data) < PROGRESS.size:
        return None
    samples = data[PROGRESS.size :].ljust(SAMPLES.size, b"\0")
    return Progress(*PROGRESS.unpack_from(data)), Samples(*SAMPLES.unpack(samples))
