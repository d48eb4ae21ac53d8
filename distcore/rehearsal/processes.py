"""Start the processes in which a script runs, so that none outlives the command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from distcore.findings import Finding

SECONDS_FOR_A_RUN = 1800
_SHOWN_BYTES = 2000


@contextlib.contextmanager
def session(
    module: str, arguments: Sequence[str], variables: Mapping[str, str], log: IO[bytes], has_pipes: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """Run ``python -m MODULE`` during a ``with`` block, and then kill it with its children, such as loader workers."""
    with subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, **variables},
        stdin=subprocess.PIPE if has_pipes else subprocess.DEVNULL,
        stdout=subprocess.PIPE if has_pipes else log,
        stderr=log,
        bufsize=0,
        start_new_session=True,
    ) as process:
        on_term = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            yield process
        finally:
            signal.signal(signal.SIGTERM, on_term)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(process: subprocess.Popen[bytes]) -> int | None:
    """Its exit code; None if it takes too long."""
    try:
        return process.wait(SECONDS_FOR_A_RUN)
    except subprocess.TimeoutExpired:
        return None


def ended_badly(who: str, code: int | None, log: Path) -> Finding:
    """For a process that has left no findings of its own."""
    ending = (
        f"had not finished its first steps after {SECONDS_FOR_A_RUN} s" if code is None else f"exited with code {code}"
    )
    return Finding.error("script-failed", "", f"{who} {ending}:\n{_last_output(log)}")


def _last_output(log: Path) -> str:
    with open(log, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        return file.read().decode(errors="replace").strip()
