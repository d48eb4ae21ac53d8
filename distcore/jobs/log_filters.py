"""Select from a job's output as it streams past. Memory is bounded, however long the output or its lines are."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator

#: A longer line is handled in parts.
_LONGEST_LINE = 1 << 20
#: The most that a tail holds.
_LONGEST_TAIL = 16 << 20
#: A progress bar ends its lines with a carriage return, and the launcher puts a prefix after each.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
#: The launcher's prefix. Before it may come a host's, as on SageMaker, or the label of ``srun --label``.
_PREFIX = re.compile(r"(?:\[[\w.-]+\] | *\d+: )?\[([a-z_]+ \d+)\] ")


def lines_of_rank(pieces: Iterable[str], rank: int, *, keep_unmarked: bool) -> Iterator[str]:
    """The lines that have this rank's prefix, and with ``keep_unmarked`` those that have no process's."""
    is_kept = False
    is_new_line = True
    for block in _whole_lines(pieces):
        kept = []
        for line in _LINE.findall(block):
            if is_new_line:
                prefix = _PREFIX.match(line)
                is_kept = prefix[1] == f"rank {rank}" if prefix else keep_unmarked
            if is_kept:
                kept.append(line)
            is_new_line = line.endswith(("\r", "\n"))
        if kept:
            yield "".join(kept)


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        end = max(held.rfind("\n"), held.rfind("\r")) + 1
        if len(held) - end > _LONGEST_LINE:
            end = len(held)
        yield held[:end]
        held = held[end:]
    yield held


class Tail:
    """The last lines of some output, and the length of all of it."""

    def __init__(self, pieces: Iterable[str], lines: int) -> None:
        self.total_length = 0
        kept: collections.deque[tuple[str, int]] = collections.deque()
        newlines = 0
        length = 0
        for piece in pieces:
            self.total_length += len(piece)
            kept.append((piece, piece.count("\n")))
            newlines += kept[-1][1]
            length += len(piece)
            while newlines - kept[0][1] > lines or length - len(kept[0][0]) > _LONGEST_TAIL:
                dropped, dropped_newlines = kept.popleft()
                newlines -= dropped_newlines
                length -= len(dropped)
        self.text = _last_lines("".join(piece for piece, _ in kept), lines)

    def after(self, pieces: Iterable[str]) -> Iterator[str]:
        """What a later reading of the same output has beyond this one."""
        to_skip = self.total_length
        for piece in pieces:
            yield piece[to_skip:]
            to_skip = max(to_skip - len(piece), 0)


def _last_lines(text: str, count: int) -> str:
    start = len(text.removesuffix("\n"))
    for _ in range(count):
        start = text.rfind("\n", 0, start)
        if start < 0:
            return text
    return text[start + 1 :]
