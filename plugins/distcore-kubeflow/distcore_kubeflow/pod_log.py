"""Read a container's log through kubectl. A stream can be dropped at any time, so reading resumes where it stopped."""

from __future__ import annotations

import queue
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO

import distcore
from distcore_kubeflow.kubectl import CALL_SECONDS, Kubectl

#: A reader that is slower than kubectl holds no more than this.
_MAX_WAITING_LINES = 1000
_TIMESTAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?(Z|[+-]\d\d:\d\d) ")


class PodLog:
    """One container's log, and how far it has been read."""

    def __init__(self, kubectl: Kubectl, pod: str, container: str) -> None:
        self._kubectl = kubectl
        self._pod = pod
        self._container = container
        self._stream: _Stream | None = None
        # --since-time counts whole seconds, so the position is a second and the lines already read from it on.
        self._second = ""
        self._lines_read = 0
        self._lines_to_skip = 0

    def follow(self, seconds: float, *, reconnect: bool = True) -> Iterator[str]:
        """Yield new lines for that long, or until the stream ends."""
        if self._stream is None and reconnect:
            self._connect("--follow")
        deadline = time.monotonic() + seconds
        while self._stream is not None and (remaining := deadline - time.monotonic()) > 0:
            line = self._stream.next_line(remaining)
            if line == b"":
                self.close()
            elif line is not None and line.endswith(b"\n"):  # the next connection repeats a line that was cut off
                yield from self._unless_seen(line)

    def rest(self) -> Iterator[str]:
        """Yield all that has been written and not yet read. Raises SubmitError if kubectl fails."""
        self.close()
        stream = self._connect()
        try:
            while line := stream.next_line(CALL_SECONDS):
                yield from self._unless_seen(line)
            problem = f"no answer in {CALL_SECONDS} s" if line is None else stream.error()
            if problem:
                raise distcore.SubmitError(f"cannot read the log of the pod {self._pod}: {problem}")
        finally:
            self.close()

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _connect(self, *flags: str) -> _Stream:
        since = [f"--since-time={self._second}"] if self._second else []
        command = self._kubectl.command(
            "logs", *flags, self._pod, f"--container={self._container}", "--timestamps", *since
        )
        self._stream = _Stream(command, self._kubectl.environ)
        self._lines_to_skip = self._lines_read
        return self._stream

    def _unless_seen(self, line: bytes) -> Iterator[str]:
        stamp = _TIMESTAMP.match(line)
        second = (stamp[1] + stamp[2]).decode() if stamp else self._second
        # stdout and stderr are stamped apart, so a line may be a little older than the one before it.
        is_counted = second >= self._second
        if self._lines_to_skip:
            if is_counted:
                self._lines_to_skip -= 1
            return
        if second > self._second:
            self._second = second
            self._lines_read = 0
        if is_counted:
            self._lines_read += 1
        yield line[stamp.end() if stamp else 0 :].decode(errors="replace")


class _Stream:
    """One run of ``kubectl logs``. A thread reads it, so that waiting for a line can have a limit."""

    def __init__(self, command: list[str], environ: dict[str, str]) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._lines: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_LINES)
        self._is_closed = False
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._lines.put(line)
                if self._is_closed:
                    return
        self._lines.put(b"")

    def next_line(self, seconds: float) -> bytes | None:
        """None if nothing came in time, and an empty line at the end."""
        try:
            return self._lines.get(timeout=seconds)
        except queue.Empty:
            return None

    def error(self) -> str:
        """Once the output has ended: why kubectl failed, if it did."""
        code = self._process.wait(CALL_SECONDS)
        self._errors.seek(0)
        return (self._errors.read().decode(errors="replace").strip() or f"exit code {code}") if code else ""

    def close(self) -> None:
        self._is_closed = True
        while self.next_line(0):  # the thread may be waiting for room
            pass
        self._process.kill()
        self._process.wait()
        self._errors.close()
