"""``distcore run`` beside torchrun: start-up time, memory, cost per process, and how soon a failure ends a job.

With the argument ``start-up``, it times only the empty jobs.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from measure import DISTCORE, medians, print_table, timed

import distcore

OURS = [DISTCORE, "run", "--no-prefix", "-n"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--standalone", "--nproc-per-node"]
# Each rank reports, and then waits until it is told to go, so that the memory of all can be read at once.
HOLD = "import os, sys\nos.write(1, b'ready\\n')\nopen(sys.argv[1]).read()\n"
ALL_REDUCE = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
"""
# Rank 1 fails after a second, and notes when. Rank 0 would go on, and ignores TERM if it is given an argument.
FAILS = """import os, signal, sys, time
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1:] else signal.SIG_DFL)
    time.sleep(60)
time.sleep(1)
open("failed", "w").write(str(time.time()))
sys.exit(7)
"""
MIB = 2**20
COMPARISON = ["Measure", "torchrun", "distcore run", "Ratio", "Target"]


@contextmanager
def holding(command: Sequence[str], ranks: int) -> Iterator[tuple[float, list[psutil.Process], list[psutil.Process]]]:
    """The seconds until every rank has reported, the launcher's own processes, and the ranks."""
    gate = os.open("gate", os.O_RDWR)
    start = time.perf_counter()
    with subprocess.Popen([*command, "gate"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            if [job.stdout.readline() for _ in range(ranks)] != [b"ready\n"] * ranks:
                sys.exit(f"failed: {' '.join(command)}")
            seconds = time.perf_counter() - start
            time.sleep(0.3)
            family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
            parents = {process.ppid() for process in family}
            yield seconds, [p for p in family if p.pid in parents], [p for p in family if p.pid not in parents]
        finally:
            os.close(gate)


def first_all_reduce(command: Sequence[str], ranks: int) -> tuple[float, float]:
    with holding([*command, "all_reduce.py"], ranks) as (seconds, launchers, workers):
        return seconds, sum(process.memory_full_info().pss for process in launchers + workers) / MIB


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) for process in processes) / 1e9


def idle_cost(launcher: Sequence[str], ranks: int, idle: float = 0) -> tuple[float, float, float]:
    """The launcher's summed RSS in MiB, the CPU milliseconds that it took to start the ranks, and those while idle."""
    command = [*launcher, str(ranks), "--no-python", "sh", "-c", "echo ready; exec cat $0"]
    with holding(command, ranks) as (_, launchers, _):
        before = cpu_seconds(launchers)
        time.sleep(idle)
        memory = sum(process.memory_info().rss for process in launchers) / MIB
        return memory, before * 1000, (cpu_seconds(launchers) - before) * 1000


def after_a_failure(*commands: Sequence[str]) -> tuple[float]:
    """The seconds from a rank's failure until every launcher has exited."""
    for job in [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]:
        job.wait()
    return (time.time() - float(Path("failed").read_text()),)


def on_two_nodes(*script: str) -> tuple[float]:
    place = ["--nodes", "2", "--main-address", "127.0.0.1", "--main-port", str(distcore.free_port())]
    return after_a_failure(*([*OURS, "1", *place, "--node-rank", node, *script] for node in "01"))


def print_failures() -> None:
    Path("fails.py").write_text(FAILS)
    cases = {
        "One node, under torchrun": lambda: after_a_failure([*TORCHRUN, "2", "fails.py"]),
        "One node (target: 1 s)": lambda: after_a_failure([*OURS, "2", "fails.py"]),
        "Two nodes (target: 5 s)": lambda: on_two_nodes("fails.py"),
        "Two nodes, the other ignoring TERM (target: 5 s)": lambda: on_two_nodes("fails.py", "stubborn"),
    }
    rows = [[name, f"{seconds:.2f} s"] for name, (seconds,) in medians(cases, 3).items()]
    print_table(["Job", "From a rank's failure to the end"], rows)


def compare(measure: str, theirs: float, ours: float, unit: str, target: str) -> list[str]:
    digits = 2 if unit == "s" else 0
    return [measure, f"{theirs:.{digits}f} {unit}", f"{ours:.{digits}f} {unit}", f"{theirs / ours:.1f}x", target]


def start_up_rows() -> list[list[str]]:
    Path("empty.py").touch()
    cases = {
        "theirs": lambda: timed([*TORCHRUN, "2", "empty.py"]),
        "ours": lambda: timed([*OURS, "2", "empty.py"]),
        "ours with a backend": lambda: timed([*OURS, "2", "--backend", "torch", "empty.py"]),
    }
    theirs, ours, with_backend = (seconds for seconds, _ in medians(cases, 9).values())
    return [
        compare("Empty script, 2 ranks", theirs, ours, "s", "8x"),
        compare("The same, with `--backend torch`", theirs, with_backend, "s", "10x"),
    ]


def main() -> None:
    os.mkfifo("gate")
    Path("all_reduce.py").write_text(ALL_REDUCE + HOLD)
    rest = medians({"theirs": lambda: idle_cost(TORCHRUN, 2, 1), "ours": lambda: idle_cost(OURS, 2, 1)}, 3)
    cases = {
        "theirs 2": lambda: first_all_reduce([*TORCHRUN, "2"], 2),
        "ours 2": lambda: first_all_reduce([*OURS, "2"], 2),
        "theirs 8": lambda: first_all_reduce([*TORCHRUN, "8"], 8),
        "ours 8": lambda: first_all_reduce([*OURS, "8", "--preload", "torch"], 8),
    }
    reduce = medians(cases, 9)
    sizes = medians({str(ranks): lambda ranks=ranks: idle_cost(OURS, ranks) for ranks in (2, 8, 64, 256)}, 9)
    print_table(
        COMPARISON,
        [
            *start_up_rows(),
            compare("Launcher's RSS, summed", rest["theirs"][0], rest["ours"][0], "MiB", "4x"),
            compare("To the first all-reduce, 2 ranks", reduce["theirs 2"][0], reduce["ours 2"][0], "s", "1.7x"),
            compare("The same, 8 ranks, `--preload torch`", reduce["theirs 8"][0], reduce["ours 8"][0], "s", "4.5x"),
            compare("The whole job's PSS there", reduce["theirs 8"][1], reduce["ours 8"][1], "MiB", "4x"),
            ["CPU in an idle second", f"{rest['theirs'][2]:.1f} ms", f"{rest['ours'][2]:.1f} ms", "", "none"],
        ],
    )
    print()
    print_table(
        ["Processes", "Launcher's RSS", "Launcher's CPU", "CPU per process"],
        [
            [name, f"{rss:.0f} MiB", f"{cpu:.0f} ms", f"{cpu / int(name):.1f} ms"]
            for name, (rss, cpu, _) in sizes.items()
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if sys.argv[1:] == ["start-up"]:
            print_table(COMPARISON, start_up_rows())
        else:
            main()
            print()
            print_failures()
