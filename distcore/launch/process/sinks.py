"""Where output goes: the launcher's own streams, and the files of ``--log-dir``. A slow reader blocks nothing here."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Callable

from distcore.launch.loop import Loop

#: How much output is held for a slow reader before the processes must wait, or for a full disk before some is dropped.
_MAX_HELD_BYTES = 4 << 20
_RETRY_INTERVAL = 0.5
_READER_HAS_GONE = (errno.EPIPE, errno.EBADF, errno.ECONNRESET)


class Sink:
    """One file or stream.

    When its reader falls behind, the processes wait, as they would without a launcher. When a write fails, as on a full
    disk, the job goes on and the write is retried.
    """

    def __init__(self, loop: Loop, fd: int, name: str, warn: Callable[[str], None]) -> None:
        self.fd = fd
        self._loop = loop
        self._name = name
        self._warn = warn
        self.is_terminal = os.isatty(fd)
        self._held = bytearray()
        #: Who wrote the last line, if it has no newline yet.
        self.open_line_writer: object = None
        #: Called once the reader has caught up.
        self.on_drained: list[Callable[[], None]] = []
        self._is_closed = False
        self._has_warned = False
        self._error: OSError | None = None
        self._dropped_bytes = 0
        self._writable = select.poll()
        self._writable.register(fd, select.POLLOUT)

    @property
    def is_congested(self) -> bool:
        return self._error is None and len(self._held) > _MAX_HELD_BYTES

    @property
    def is_drained(self) -> bool:
        return self._error is not None or not self._held

    def write(self, writer: object, data: bytes) -> None:
        """Write text, first ending a line that another writer has left open."""
        if data:
            separator = b"" if self.open_line_writer in (None, writer) else b"\n"
            self.open_line_writer = None if data.endswith(b"\n") else writer
            self.write_unchanged(separator + data)

    def write_unchanged(self, data: bytes) -> None:
        if self._is_closed:
            return
        if self._error and (self._dropped_bytes or len(self._held) > _MAX_HELD_BYTES):
            self._dropped_bytes += len(data)
            return
        self._held += data
        if self._error is None:
            self._flush()

    def _flush(self) -> None:
        previous_error = self._error
        self._error = None
        try:
            # O_NONBLOCK would change the stream for all who share it. A write this small cannot block once it is ready.
            while self._held and self._writable.poll(0):
                del self._held[: os.write(self.fd, self._held[: select.PIPE_BUF])]
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno in _READER_HAS_GONE or self.is_terminal:  # as after `| head`; the job goes on
                self._is_closed = True
                self._held.clear()
            else:
                self._error = error
                self._loop.after(self, _RETRY_INTERVAL, self._flush)
        if self._held and self._error is None:
            self._loop.watch(self.fd, self._flush, writable=True)
        else:
            self._loop.unwatch(self.fd)
            while self.on_drained:
                self.on_drained.pop()()
        if self._error and not self._has_warned:
            self._has_warned = True
            self._warn(
                f"cannot write to {self._name}: {self._error.strerror}; its output is held until writing works again"
            )
        elif previous_error and self._error is None and self._dropped_bytes:
            dropped = self._dropped_bytes
            self._dropped_bytes = 0
            self.write_unchanged(f"\ndistcore: {dropped} bytes of output were lost here\n".encode())
            self._warn(f"{self._name} can be written again; {dropped} bytes of its output were lost")

    def finish(self) -> None:
        """Retry a failed write one last time."""
        if self._error:
            self._flush()
        if self._error:
            lost = len(self._held) + self._dropped_bytes
            self._warn(f"the last {lost} bytes of output could not be written to {self._name}: {self._error.strerror}")


class Output:
    """The launcher's own streams, and its processes' log files."""

    def __init__(self, loop: Loop, log_dir: str | None) -> None:
        self._loop = loop
        self._log_dir = log_dir
        self._logs: dict[str, Sink] = {}
        self.stdout = Sink(loop, 1, "stdout", self._warn)
        # Where both streams are one file they share a Sink, so that their lines are never mixed.
        self.stderr = self.stdout if os.path.sameopenfile(1, 2) else Sink(loop, 2, "stderr", self._warn)

    def say(self, message: str) -> None:
        self.stderr.write(self, f"distcore: {message}\n".encode(errors="replace"))

    def _warn(self, message: str) -> None:
        self.say(f"warning: {message}")

    def log_of(self, process_name: str) -> Sink | None:
        """A process's log file, which stays open across restarts."""
        if self._log_dir and process_name not in self._logs:
            path = os.path.join(self._log_dir, process_name.replace(" ", "-") + ".log")
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self._logs[process_name] = Sink(self._loop, fd, path, self._warn)
        return self._logs.get(process_name)

    def close_logs(self) -> None:
        for log in self._logs.values():
            os.close(log.fd)

    def finish(self) -> None:
        for sink in dict.fromkeys([*self._logs.values(), self.stdout, self.stderr]):
            sink.finish()

    @property
    def is_drained(self) -> bool:
        return self.stdout.is_drained and self.stderr.is_drained
