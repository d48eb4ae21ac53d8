"""The sweep of jobs.md, with shell scripts standing in for Slurm's programs. Its second job fails."""

import os
from pathlib import Path

from page import run

programs = {
    "sbatch": 'cat >>scripts; id=$(grep -c "^#!/bin/bash" scripts); echo "output of $id" >slurm-$id.out; echo $id',
    "scontrol": "echo Invalid job id >&2; exit 1",
    "sacct": 'echo "1|n1|COMPLETED|0:0|"; echo "2|n1|FAILED|1:0|"; echo "3|n1|COMPLETED|0:0|"',
}
Path("bin").mkdir()
for name, body in programs.items():
    Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
    Path("bin", name).chmod(0o755)
os.environ["PATH"] = f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"
Path("train.py").touch()

jobs = run("jobs.md", 0)["jobs"]
assert [job.status().state for job in jobs] == ["succeeded", "failed", "succeeded"]
assert jobs[1].logs() == "output of 2\n"
