"""Relay the processes' output in whole, prefixed lines, without ever blocking the supervisor."""

from __future__ import annotations

import contextlib
import os
import re
import select
from typing import BinaryIO

from distcore.launch.loop import Loop

_LINE_START = re.compile(rb"\n(?=.)|\r(?=[^\r\n])", re.DOTALL)
_PROMPT = (b") ", b"> ", b"? ")
_BACKLOG = 4 << 20
_LONGEST_LINE = 16 << 20


class Sink:
    """One of the launcher's own streams. When its reader falls behind, the processes wait as they would alone."""

    def __init__(self, loop: Loop, fd: int) -> None:
        self.fd, self._loop = fd, loop
        self.is_terminal = os.isatty(fd)
        self.backlog = bytearray()
        #: Who wrote the line that has no newline yet.
        self.writer: object = None
        self.paused: list[Stream] = []
        self._is_closed = False

    def write(self, writer: object, data: bytes) -> None:
        if self._is_closed or not data:
            return
        if self.writer not in (None, writer):
            self.backlog += b"\n"
        self.backlog += data
        self.writer = None if data.endswith(b"\n") else writer
        self._flush()

    def _flush(self) -> None:
        # O_NONBLOCK would change the stream for everyone who shares it. A write this small cannot block once ready.
        try:
            while self.backlog and select.select([], [self.fd], [], 0)[1]:
                del self.backlog[: os.write(self.fd, self.backlog[: select.PIPE_BUF])]
        except BlockingIOError:
            pass
        except OSError:  # the reader has gone, as after `| head`; the job goes on
            self._is_closed = True
            self.backlog.clear()
        if self.backlog:
            self._loop.watch(self.fd, self._flush, writable=True)
            return
        self._loop.unwatch(self.fd)
        while self.paused:
            self.paused.pop().resume()


def open_sinks(loop: Loop) -> tuple[Sink, Sink]:
    """stdout and stderr; one Sink where both are one file, so that their lines cannot cut into each other."""
    out = Sink(loop, 1)
    return out, out if os.path.sameopenfile(1, 2) else Sink(loop, 2)


class Stream:
    """One process's stdout or stderr. It is a terminal where ours is, so that progress bars draw."""

    def __init__(
        self, loop: Loop, sink: Sink, prefix: str, log: BinaryIO | None, *, is_alone: bool, prompts: bool
    ) -> None:
        self._loop, self._sink, self._prefix, self._log = loop, sink, prefix.encode(), log
        # Half a line is worth showing to a person, or where no other process can cut into it.
        self._shows_halves, self._prompts = is_alone or sink.is_terminal, prompts
        self.fd, self.child_end = _open_terminal(sink.fd, len(prefix)) if sink.is_terminal else os.pipe()
        os.set_blocking(self.fd, False)
        self._held = bytearray()
        self._last = b"\n"
        self._tail = b""
        self.resume()

    def resume(self) -> None:
        if self.fd >= 0:
            self._loop.watch(self.fd, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:  # a terminal's way of saying that its last writer has gone
            data = b""
        if not data:
            self._release()
            self._loop.unwatch(self.fd)
            os.close(self.fd)
            self.fd = -1
            return False
        self._take(data)
        if len(self._sink.backlog) > _BACKLOG:
            self._loop.unwatch(self.fd)
            self._sink.paused.append(self)
        return True

    def _take(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-8192:]
        if self._log is not None:
            with contextlib.suppress(OSError):  # a full disk must not end the job, whose output still shows
                self._log.write(data)
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self._release()
        self._held += rest
        if b"\r" in rest or self._sink.writer is self or len(self._held) > _LONGEST_LINE:
            self._release()
        elif self._held and (self._shows_halves or (self._prompts and rest.endswith(_PROMPT))):
            self._loop.after(self, 0.2, self._release)

    def _release(self) -> None:
        """Write what is held back. Short of a newline, that is a progress bar, a prompt or the end of the stream."""
        self._loop.cancel(self)
        data, self._held = bytes(self._held), bytearray()
        if not data:
            return
        last, self._last = self._last if self._sink.writer is self else b"\n", data[-1:]
        if self._prefix:
            data = _LINE_START.sub(rb"\g<0>" + self._prefix, last + data)[1:]
        self._sink.write(self, data)

    def drain(self) -> None:
        """Take what an ended process left in the pipe. A descendant that keeps writing cannot hold us here."""
        for _ in range(64):
            if self.fd < 0 or not self._read():
                break

    def last_lines(self) -> str:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self._tail.decode(errors="replace"))
        lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        return "\n".join([line[:400] for line in lines if line][-12:])

    def close(self) -> None:
        self.drain()
        self._release()
        if self.fd >= 0:
            self._loop.unwatch(self.fd)
        self.abandon()

    def abandon(self) -> None:
        """Close our ends and write nothing, as a forked rank must."""
        if self.fd >= 0:
            os.close(self.fd)
        if self._log is not None:
            self._log.close()
        self.fd = -1


def _open_terminal(like: int, indent: int) -> tuple[int, int]:
    import fcntl
    import struct
    import termios

    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal turns newlines into CR LF; doing it twice would break lines
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    columns, rows = os.get_terminal_size(like)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, max(columns - indent, 0), 0, 0))
    return ours, theirs
