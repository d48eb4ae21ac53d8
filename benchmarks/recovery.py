"""How soon a hang is diagnosed and a dead rank is replaced, and what reporting progress costs a step.

nvidia-resiliency-ext's ``ft_launcher`` is measured too, where that package is installed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from measure import DISTCORE, medians, print_table

HANG_TIMEOUT = 3
ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 1
OURS = [DISTCORE, "run", "--no-prefix", "-n", "2"]
PRELOADED = [*OURS, "--preload", "torch._dynamo"]
TWO_RANKS = ["--standalone", "--nproc-per-node", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", *TWO_RANKS]
FT_LAUNCHER = [sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher", *TWO_RANKS]
FT_LAUNCHER += [f"--ft-rank-heartbeat-timeout={HANG_TIMEOUT}", "--ft-workload-check-interval=0.5"]
FT_LAUNCHER += ["--ft-enable-nic-monitor=false"]
# Rank 1 meets the fault in argv at its fifth step, and notes when. The first step after a restart notes the time too.
TRAIN = """import ctypes, os, signal, sys, threading, time, timeit
from pathlib import Path
import torch, distcore

fault, monitor = sys.argv[1], None
if sys.argv[2:]:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient
    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
with distcore.get_strategy("torch") as strategy:
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
    engine = strategy.engine(model, lambda m: torch.optim.SGD(m.parameters(), 0.01), lambda m, x: m(x).square().mean())
    inputs, is_restart = torch.randn(64, 512), Path("struck").exists()
    for step in range(1 if is_restart else 10):
        if step == 4 and not strategy.is_main and fault != "none":
            Path("struck").write_text(str(time.time()))
            if fault in ("killed", "frozen"):
                os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            (ctypes.PyDLL(None) if fault == "in C" else time).sleep(600)
        engine.step(inputs)
        if monitor:
            monitor.send_heartbeat()
    if strategy.is_main:
        Path("stepped").write_text(str(time.time()))
    if fault == "none":
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "distcore-monitor")
        clock = time.pthread_getcpuclockid(thread.ident)
        before = time.clock_gettime(clock)
        step_time = timeit.timeit(lambda: engine.step(inputs), number=300) / 300
        sampling = (time.clock_gettime(clock) - before) / 300
        if strategy.is_main:
            print(step_time, timeit.timeit(strategy.heartbeat, number=10_000) / 10_000, sampling)
"""


def seconds_until_printed(command: Sequence[str], *words: str) -> tuple[float, bool]:
    """From the fault to the first line that has ``words[0]``, and whether that line has all of the ``words``."""
    Path("struck").unlink(missing_ok=True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        line = next((line for line in job.stdout if words[0] in line), None)
        if line is None:
            sys.exit(f"no hang was reported by: {' '.join(command)}")
        seconds = time.time() - float(Path("struck").read_text())
        job.communicate()
    return seconds, all(word in line for word in words)


def seconds_to_recover(launcher: Sequence[str]) -> tuple[float]:
    Path("struck").unlink(missing_ok=True)
    subprocess.run([*launcher, "--max-restarts=1", "train.py", "killed"], capture_output=True, check=True, timeout=300)
    return (float(Path("stepped").read_text()) - float(Path("struck").read_text()),)


def print_hangs(has_ft_launcher: bool) -> None:
    rows = []
    for fault in ("asleep", "in C", "frozen"):
        command = [*PRELOADED, f"--hang-timeout={HANG_TIMEOUT}", "train.py", fault]
        seconds, is_right = seconds_until_printed(command, "no progress for", "wait for rank 1 ")
        rows.append([f"distcore run, a rank {fault}", f"{seconds:.1f} s", "the stuck one" if is_right else "WRONG"])
    if has_ft_launcher:
        seconds, _ = seconds_until_printed(
            [*FT_LAUNCHER, "train.py", "asleep", "ft"], "Did not get subsequent heartbeat"
        )
        rows.append(["ft_launcher, a rank asleep", f"{seconds:.1f} s", "each one that misses a heartbeat"])
    print_table([f"Timeout of {HANG_TIMEOUT} s", f"To the report (target: {HANG_TIMEOUT + 3} s)", "Rank named"], rows)


def print_restarts(has_ft_launcher: bool) -> None:
    launchers = {"torchrun": TORCHRUN, "distcore run --preload (target: 3x)": PRELOADED}
    launchers |= {"ft_launcher": FT_LAUNCHER} if has_ft_launcher else {}
    times = medians({name: lambda how=how: seconds_to_recover(how) for name, how in launchers.items()}, ROUNDS)
    rows = [[name, f"{seconds:.2f} s", f"{times['torchrun'][0] / seconds:.1f}x"] for name, (seconds,) in times.items()]
    print_table(["Launcher", "From a rank's death to the next finished step", "Sooner than torchrun"], rows)


def print_reporting_cost() -> None:
    """The difference between two runs would drown in noise, so this adds up the CPU time, as if none overlapped."""
    Path("struck").unlink(missing_ok=True)
    step, report, sampling = map(float, subprocess.check_output([*PRELOADED, "train.py", "none"]).split())
    row = [f"{step * 1e3:.1f} ms", f"{report * 1e6:.1f} us", f"{sampling * 1e6:.1f} us"]
    print_table(
        ["Step", "Its report", "Its share of stack sampling", "Cost (target: under 0.5%)"],
        [[*row, f"{(report + sampling) / step:.2%}"]],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("train.py").write_text(TRAIN)
        has_ft_launcher = find_spec("nvidia_resiliency_ext") is not None
        print_hangs(has_ft_launcher)
        print()
        print_restarts(has_ft_launcher)
        print()
        print_reporting_cost()
