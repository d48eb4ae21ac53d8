"""How the ranks agree on a result, and find out whether they all see one folder."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from distcore.errors import DistcoreError
from distcore.training.checkpoint.storage import LocalLocation, Location
from distcore.training.together import Ranks, together
from distcore.training.workers import Workers

T = TypeVar("T")
#: NFS may go on saying for a minute that a folder is not there, once it has looked and found none.
_SECONDS_ON_SEVERAL_NODES = 70.0
_SECONDS_ON_ONE_NODE = 10.0


class _Carrier:
    """Sends a value along with the exchange that ends ``together``."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.value: object = None
        self.values: list[object] = []

    def all_gather(self, value: T) -> list[T]:
        pairs = self._ranks.all_gather((value, self.value))
        self.values = [carried for _, carried in pairs]
        return [own for own, _ in pairs]


def on_every_rank(ranks: Ranks, action: str, function: Callable[[], T]) -> list[T]:
    """Every rank's result of ``function``, in one exchange. Any rank's failure is raised on all."""
    carrier = _Carrier(ranks)
    with together(carrier, action):
        carrier.value = function()
    return carrier.values  # type: ignore[return-value]


def on_main_rank(strategy: Workers, action: str, function: Callable[[], T], ranks: Ranks | None = None) -> T:
    """The main rank's result of ``function``, on every rank. Its failure is raised on all.

    A thread in the background passes ``ranks`` of its own.
    """
    outcome: list[T] = []
    failure = None
    try:
        if strategy.is_main:
            outcome.append(function())
    except Exception as error:
        failure = error
    message = (outcome, failure and explain(failure))
    outcome, cause = ranks.all_gather(message)[0] if ranks else strategy.broadcast(message)
    if cause is not None:
        raise DistcoreError(f"cannot {action}: {cause}") from failure
    return outcome[0]


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, DistcoreError) else f"{type(error).__name__}: {error}"


def require_visible(strategy: Workers, file: Location) -> None:
    """Wait for a file that the main rank has seen."""
    is_one_node = len(strategy.environment.nodes) == 1
    deadline = time.monotonic() + (_SECONDS_ON_ONE_NODE if is_one_node else _SECONDS_ON_SEVERAL_NODES)
    while not _is_visible(file):
        if time.monotonic() > deadline:
            raise DistcoreError(
                "rank 0's folder is not there; use a file system that all nodes share, or a bucket, as in s3://NAME/run"
            )
        time.sleep(0.1)


def _is_visible(file: Location) -> bool:
    if not isinstance(file, LocalLocation):
        return file.is_file()
    if os.path.exists(file.path):
        return True
    for folder in reversed(file.path.parents):
        with contextlib.suppress(OSError), os.scandir(folder):  # opening a folder makes NFS ask its server again
            pass
    return os.path.exists(file.path)


def require_shared(strategy: Workers, path: Location) -> None:
    """Refuse a folder in which the ranks will not be able to save together. It leaves nothing behind."""
    action = f"keep checkpoints in {path}"
    probe = path / f".probe-{uuid.uuid4().hex[:8]}"
    new_folders: list[Path] = []

    def leave_probe() -> str | None:
        if isinstance(probe, LocalLocation):
            new_folders.extend(folder for folder in probe.path.parents if not folder.exists())
        try:
            probe.mark()
        except OSError:
            if not path.entries():
                raise
            return None  # a job may resume from a folder that it can only read, and save elsewhere
        return probe.name

    try:
        name = on_main_rank(strategy, action, leave_probe)
        with together(strategy, action):
            if name is not None:
                require_visible(strategy, path / name)
    finally:
        if strategy.is_main:
            with contextlib.suppress(OSError):
                probe.delete()
                for folder in new_folders:
                    folder.rmdir()
