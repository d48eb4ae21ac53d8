"""Timing and table helpers for the benchmarks."""

from __future__ import annotations

import math
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

DISTCORE = str(Path(sys.executable).with_name("distcore"))


def timed(command: Sequence[str]) -> tuple[float, float]:
    """A command's wall time in seconds, and the peak RSS of its largest process in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = status
    if status:
        sys.exit(f"failed: {' '.join(command)[:200]}")
    return seconds, usage.ru_maxrss / 1024


def medians(cases: Mapping[str, Callable[[], Sequence[float]]], rounds: int) -> dict[str, list[float]]:
    """Run the cases in turn, so that a change in the machine's load hits them alike. The first round only warms up."""
    samples = [{name: case() for name, case in cases.items()} for _ in range(rounds + 1)][1:]
    return {name: [*map(statistics.median, zip(*(sample[name] for sample in samples), strict=True))] for name in cases}


def difference(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """How much longer ours took in the median pair, and half of that median's 95% confidence interval."""
    ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    outside = max(round(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1, 0)  # by the sign test
    return f"{statistics.median(ratios) - 1:+.1%} ± {(ratios[-1 - outside] - ratios[outside]) * 50:.1f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
