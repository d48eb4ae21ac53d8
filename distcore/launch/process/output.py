"""Relay a process's output in whole lines, with its name in front of each."""

from __future__ import annotations

import os
import re

from distcore.launch.loop import Loop
from distcore.launch.process.sinks import Sink

_LINE_START = re.compile(rb"\n(?=.)|\r(?=[^\r\n])", re.DOTALL)
_PROMPT_ENDINGS = (b") ", b"> ", b"? ")
_MAX_LINE_BYTES = 16 << 20


class Stream:
    """One process's stdout or stderr. It is a terminal if the launcher's is, so that progress bars are drawn.

    With no ``sink``, the output goes only to the ``log``.
    """

    def __init__(
        self,
        loop: Loop,
        sink: Sink | None,
        prefix: str,
        log: Sink | None,
        *,
        is_only_process: bool,
        shows_prompts: bool,
    ) -> None:
        self._loop = loop
        self._sink = sink
        self._prefix = prefix.encode()
        self._log = log
        terminal = sink.fd if sink and sink.is_terminal else None
        # Show an unfinished line on a terminal, or if no other process's output can split it.
        self._shows_unfinished_lines = is_only_process or terminal is not None
        self._shows_prompts = shows_prompts
        self.fd, self.child_end = os.pipe() if terminal is None else _open_terminal(terminal, len(prefix))
        os.set_blocking(self.fd, False)
        self._held = bytearray()
        self._last_byte = b"\n"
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
        except OSError:  # how a terminal reports that its last writer has gone
            data = b""
        if not data:
            self._write_held()
            self._loop.unwatch(self.fd)
            os.close(self.fd)
            self.fd = -1
            return False
        self._relay(data)
        if self._sink and self._sink.is_congested:
            self._loop.unwatch(self.fd)
            self._sink.on_drained.append(self.resume)
        return True

    def _relay(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-8192:]
        if self._log:
            self._log.write_unchanged(data)
        if self._sink is None:
            return
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self._write_held()
        self._held += rest
        if b"\r" in rest or self._sink.open_line_writer is self or len(self._held) > _MAX_LINE_BYTES:
            self._write_held()
        elif self._held and (self._shows_unfinished_lines or (self._shows_prompts and rest.endswith(_PROMPT_ENDINGS))):
            self._loop.after(self, 0.2, self._write_held)

    def _write_held(self) -> None:
        """Write what is held back. If it lacks a newline, it is a progress bar, a prompt or the end of the stream."""
        self._loop.cancel(self)
        data = bytes(self._held)
        self._held = bytearray()
        if not data or self._sink is None:
            return
        last = self._last_byte if self._sink.open_line_writer is self else b"\n"
        self._last_byte = data[-1:]
        if self._prefix:
            data = _LINE_START.sub(rb"\g<0>" + self._prefix, last + data)[1:]
        self._sink.write(self, data)

    def drain(self) -> None:
        """Read what an exited process left in the pipe, up to a limit, since a descendant may keep writing."""
        for _ in range(64):
            if self.fd < 0 or not self._read():
                break

    def last_lines(self) -> str:
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self._tail.decode(errors="replace"))
        lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        return "\n".join([line[:400] for line in lines if line][-12:])

    def close(self) -> None:
        self.drain()
        self._write_held()
        if self.fd >= 0:
            self._loop.unwatch(self.fd)
        self.close_without_writing()

    def close_without_writing(self) -> None:
        """For a forked rank, which must not write the launcher's buffered output again."""
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1


def without_frames(text: str) -> str:
    """What comes after the last frame of a traceback in ``text``, or all of it if it has none."""
    kept: list[str] = []
    is_in_frame = False
    for line in text.splitlines():
        bare = re.sub(r"^\[rank\d+\]: ", "", line)  # a framework's own prefix
        starts_frame = bare.startswith(("Traceback (most recent call last):", '  File "'))
        if starts_frame:
            kept.clear()
        is_in_frame = starts_frame or (is_in_frame and bare.startswith(" "))
        if not is_in_frame:
            kept.append(line)
    return "\n".join(kept)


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
