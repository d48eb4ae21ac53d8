"""``distcore check`` with every plugin installed, beside ``import torch``."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
from pathlib import Path

from measure import DISTCORE, medians, print_table, timed

JOB = """backend: deepspeed
strategy: deepspeed_stage_2
batch: {{micro_size: 2, accumulation: 4}}
precision: bf16
resources: {{nodes: {nodes}, procs_per_node: 8}}
env: {{NCCL_DEBUG: WARN}}
slurm: {{partition: gpu, time: "12:00:00"}}
"""
DEEPSPEED = {"train_batch_size": 64, "gradient_clipping": 1.0, "zero_optimization": {"stage": 2}}


def main() -> None:
    for nodes in (*range(1, 101), 12_500):
        Path(f"{nodes}.yaml").write_text(JOB.format(nodes=nodes))
    Path("deepspeed.json").write_text(json.dumps(DEEPSPEED))
    commands = {
        "`import torch`": [sys.executable, "-c", "import torch"],
        "One file, 8 ranks": [DISTCORE, "check", "1.yaml"],
        "One DeepSpeed JSON file": [DISTCORE, "check", "deepspeed.json"],
        "A hundred files": [DISTCORE, "check", *(f"{nodes}.yaml" for nodes in range(1, 101))],
        "One file, 100,000 ranks": [DISTCORE, "check", "12500.yaml"],
    }
    results = medians({name: functools.partial(timed, command) for name, command in commands.items()}, 9)
    torch, one, foreign, hundred, large = (seconds for seconds, _ in results.values())
    verdicts = [
        ("", ""),
        (f"{one / torch:.2f} of `import torch`", "0.2, and 80 MiB"),
        (f"{foreign / torch:.2f} of `import torch`", "0.2, and 80 MiB"),
        (f"{hundred / one:.1f}x one file", "10x"),
        (f"{large / one:.1f}x 8 ranks", "2x"),
    ]
    rows = zip(results.items(), verdicts, strict=True)
    print_table(
        ["Command", "Wall", "Peak RSS", "Ratio", "At most"],
        [[name, f"{seconds:.2f} s", f"{memory:.0f} MiB", *verdict] for (name, (seconds, memory)), verdict in rows],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
