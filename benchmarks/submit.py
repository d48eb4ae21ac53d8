"""A sweep of 100 jobs through ``distcore.submit``, beside 100 runs of sbatch. It starts the tests' Slurm, as root."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import medians, print_table

import distcore

RIG = Path(__file__).resolve().parents[1] / "plugins/distcore-slurm/tests/rig.sh"
CONFIG = {"backend": "torch", "resources": {"nodes": 2, "procs_per_node": 2}, "slurm": {"options": {"hold": True}}}
JOBS = 100
FILES = 300


def sbatch(number: int) -> None:
    subprocess.run(["sbatch", "--hold", "-N2", f"--wrap=python train.py {number}"], check=True, capture_output=True)


def submit(number: int, snapshot: bool) -> None:
    distcore.submit("train.py", number, config=CONFIG, to="slurm", snapshot=snapshot)


def sweep(submit_one: Callable[[int], None]) -> list[float]:
    start = time.perf_counter()
    for number in range(JOBS):
        submit_one(number)
    return [time.perf_counter() - start]


def compare() -> None:
    for name in ("train.py", *(f"package{number % 20}/module{number}.py" for number in range(FILES - 1))):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"# {name}\n" * 300)
    time.sleep(2)  # git and distcore both distrust the times of files that were written just now
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    cases = {
        "`sbatch`": sbatch,
        "`distcore.submit`": functools.partial(submit, snapshot=False),
        f"With a snapshot of {FILES} files": functools.partial(submit, snapshot=True),
    }
    results = medians({name: functools.partial(sweep, case) for name, case in cases.items()}, 3)
    (baseline,) = results["`sbatch`"]
    print_table(
        [f"{JOBS} submissions", "Wall", "More than `sbatch`, for each job"],
        [[name, f"{wall:.2f} s", f"{(wall - baseline) / JOBS * 1000:.0f} ms"] for name, (wall,) in results.items()],
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="distcore-slurm-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)  # for munge
        project = Path(folder, "project")
        project.mkdir()
        rig = ["bash", str(RIG), folder]
        try:
            subprocess.run([*rig, "up"], check=True, timeout=300)
            command = [*rig, "on", "ctl", sys.executable, str(Path(__file__).resolve()), "--on-the-login-node"]
            subprocess.run(command, cwd=project, env={**os.environ, "XDG_STATE_HOME": folder}, check=True, timeout=600)
        finally:
            subprocess.run([*rig, "down"], check=True, timeout=60)


if __name__ == "__main__":
    compare() if "--on-the-login-node" in sys.argv else main()
