"""Slurm's short forms for hosts, ``node[01-03,07]``, and for the tasks on each, ``2(x3),1``."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

import distcore

#: Slurm's own limit for one range.
MAX_HOSTS = 65_536
_LONGEST_NAME = 255
#: One part of a name: literal text, or a bracket's ranges, each with the width that it pads to.
_Part = str | list[tuple[range, int]]


def expand_hostlist(hostlist: str) -> list[str]:
    """The names that ``scontrol show hostnames`` prints, in its order.

    Args:
        hostlist: Slurm's short form, such as ``gpu-[08-09],login``.

    Raises:
        DetectionError: For a list that is malformed, or has more than 65,536 hosts.
    """
    return list(hosts_in(hostlist))


def hosts_in(hostlist: str, source: str = "the hostlist") -> Iterator[str]:
    """Validate the whole list now, and produce its names lazily."""
    patterns = []
    count = 0
    try:
        for match in re.finditer(r"(?:[^,\s\[]+|\[[^\[\]]*\]?)+", hostlist):
            parts = _parse(match[0])
            patterns.append(parts)
            count += math.prod(sum(len(span) for span, _ in part) for part in parts if not isinstance(part, str))
            if count > MAX_HOSTS:
                raise ValueError(f"it has more than {MAX_HOSTS:,} hosts")
    except ValueError as error:
        raise _malformed(source, hostlist, f"{error}; expected a list such as node[01-03,07]") from None
    return itertools.chain.from_iterable(map(_expand, patterns))


def _parse(pattern: str) -> list[_Part]:
    parts: list[_Part] = []
    length = 0
    for index, text in enumerate(re.split(r"\[([^\[\]]*)\]", pattern)):
        if index % 2:
            ranges = [_parse_range(item) for item in text.split(",")]
            parts.append(ranges)
            length += max(max(width, len(str(span[-1]))) for span, width in ranges)
        elif "[" in text or "]" in text:
            raise ValueError("its brackets do not match")
        else:
            parts.append(text)
            length += len(text)
        if length > _LONGEST_NAME:
            raise ValueError(f"a name is longer than {_LONGEST_NAME} characters")
    return parts


def _parse_range(text: str) -> tuple[range, int]:
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not match:
        raise ValueError(f"{text[:40]!r} is neither a number nor a range")
    span = range(int(match[1]), int(match[2] or match[1]) + 1)
    if not span:
        raise ValueError(f"the range {text} runs backwards")
    return span, len(match[1])


def _expand(parts: list[_Part]) -> Iterator[str]:
    *leading, last = [
        [part] if isinstance(part, str) else [f"{number:0{width}}" for span, width in part for number in span]
        for part in parts[:-1] or [""]
    ]
    # In Slurm's order the last bracket varies fastest, then the first, the second and so on.
    for reversed_prefix in itertools.product(*reversed(leading)):
        prefix = "".join(reversed(reversed_prefix))
        yield from (f"{prefix}{number}{parts[-1]}" for number in last)


def task_counts(text: str, source: str) -> list[int]:
    """The number of tasks on each node."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,8})\))?", item)
        if not match:
            raise _malformed(source, text, "expected counts such as 2(x3),1")
        repeats = int(match[2] or 1)
        if len(counts) + repeats > MAX_HOSTS:
            raise _malformed(source, text, f"it has more than {MAX_HOSTS:,} nodes")
        counts += [int(match[1])] * repeats
    return counts


def _malformed(source: str, text: str, problem: str) -> distcore.DetectionError:
    ellipsis = "..." if len(text) > 60 else ""
    return distcore.DetectionError(f"cannot read {source}, {text[:60]!r}{ellipsis}: {problem}")
