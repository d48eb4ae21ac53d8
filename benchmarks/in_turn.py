"""Time several implementations of one training step, which take turns in one job of two ranks."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from measure import DISTCORE, difference, print_table

#: A function that takes one step and returns its loss.
Step = Callable[[], float]
#: For each side, the median seconds of a step, and its difference from the first side's step in the same round.
Times = dict[str, tuple[float, str]]
_WARM_UP_ROUNDS = 4


def step_times(sides: Mapping[str, Step], rounds: int) -> Times:
    names = list(sides)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(_WARM_UP_ROUNDS + rounds):
        first = number % len(names)
        losses = []
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            losses.append(sides[name]())
            if number >= _WARM_UP_ROUNDS:
                samples[name].append(time.perf_counter() - start)
        assert max(losses) - min(losses) < 1e-4, "the sides do not train alike"
    return {name: (statistics.median(own), difference(own, samples[names[0]])) for name, own in samples.items()}


def main(script: str, preload: str, measure: Callable[[], Mapping[str, Times]]) -> None:
    """Launch ``script``, whose ranks call ``measure`` for the times of each layout, and print a table."""
    if sys.argv[1:] == ["rank"]:
        print("result", json.dumps(measure()))
        return
    command = [DISTCORE, "run", "-n", "2", "--preload", preload, script, "rank"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stderr)
    print_times(json.loads(done.stdout.partition("result ")[2].splitlines()[0]))


def print_times(layouts: Mapping[str, Times]) -> None:
    baseline, *others = next(iter(layouts.values()))
    rows = [[layout, f"{times[baseline][0] * 1000:.1f}"] for layout, times in layouts.items()]
    header = ["layout", f"{baseline} ms"]
    for name in others:
        header += [f"{name} ms", "target +2%"]
        for row, times in zip(rows, layouts.values(), strict=True):
            row += [f"{times[name][0] * 1000:.1f}", times[name][1]]
    print_table(header, rows)


def compare_small(name: str, by_hand: Step, engine: Step, rounds: int) -> list[str]:
    """A table's row, with the median ratios of wall time and of CPU time. The second suits a busy machine."""
    sides = [by_hand, engine]
    wall: list[list[float]] = [[], []]
    cpu: list[list[float]] = [[], []]
    for number in range(_WARM_UP_ROUNDS + rounds):
        losses = []
        for side in (number % 2, 1 - number % 2):
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            losses.append(sides[side]())
            if number >= _WARM_UP_ROUNDS:
                wall[side].append(time.perf_counter() - wall_start)
                cpu[side].append(time.process_time() - cpu_start)
        assert number > _WARM_UP_ROUNDS or max(losses) - min(losses) < 1e-3, f"{name}: the sides differ: {losses}"
    ratios = [statistics.median(map(float.__truediv__, ours, plain)) for plain, ours in (wall, cpu)]
    return [name, f"{statistics.median(wall[0]) * 1000:.1f} ms", *(f"{ratio:.2f}x" for ratio in ratios)]


def main_small(script: str, backend: str, measure: Callable[[], list[list[str]]]) -> None:
    """Launch ``script`` on two ranks, which call ``measure`` for the rows of ``compare_small``."""
    if sys.argv[1:] != ["rank"]:
        command = [DISTCORE, "run", "-n", "2", "--backend", backend, "--preload", backend, script, "rank"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
        if done.returncode:
            sys.exit(done.stderr)
        rows = json.loads(done.stdout.partition("result ")[2].splitlines()[0])
        print_table(["Work", "By hand", "Engine", "Engine, CPU time"], rows)
    else:
        print("result", json.dumps(measure()))
