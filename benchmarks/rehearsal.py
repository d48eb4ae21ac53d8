"""What ``distcore rehearse`` costs, beside importing its frameworks; and with ``--accuracy``, how right it is."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from measure import DISTCORE, print_table, timed

TESTS = Path(__file__).parents[1] / "plugins/distcore-torch/tests"
MEASURED = [json.loads(line) for line in (TESTS / "h200_peaks.jsonl").read_text().splitlines()]


def command(case):
    settings = {"precision": case["precision"], "parallel.zero_stage": case["zero_stage"]}
    settings |= {"torch.cast_parameters": case["cast_parameters"], "torch.recompute": case["recompute"]}
    flags = [f"--set={key}={value}" for key, value in (settings | {"batch.micro_size": case["micro_size"]}).items()]
    world = [f"--nodes={max(case['world'] // 8, 1)}", f"-n{min(case['world'], 8)}"]
    script = [str(TESTS / "scripts/causal_lm.py"), json.dumps(case["config"]), str(case["length"])]
    return [DISTCORE, "rehearse", "--json", "--backend=torch", *world, *flags, *script]


def accuracy():
    rows = []
    errors = []
    for case in MEASURED:
        peak = json.loads(subprocess.check_output(command(case), timeout=1800))["peak_bytes"] / 2**30
        errors.append(abs(peak / case["allocated_gib"] - 1))
        layout = f"{case['world']} ranks, stage {case['zero_stage']}, {case['micro_size']} x {case['length']}"
        rows.append([case["model"], layout, f"{case['allocated_gib']:.2f}", f"{peak:.2f}", f"{errors[-1]:.1%}"])
    print_table(["Model", "Job", "Measured, GiB", "Rehearsed, GiB", "Error"], rows)
    print(f"\nlargest error {max(errors):.1%} (target: 10%), median {statistics.median(errors):.1%} (target: 3%)")


def cost():
    importing = statistics.median(timed([sys.executable, "-c", "import torch, transformers"])[0] for _ in range(3))
    llama_8b = next(case for case in MEASURED if case["model"] == "llama-8b")
    results = {ranks: timed(command(llama_8b | {"world": ranks})) for ranks in (64, 4096)}
    rows = [[str(ranks), f"{s:.1f}", f"{s / importing:.1f}", f"{mib:.0f}"] for ranks, (s, mib) in results.items()]
    print_table(["Ranks", "Seconds", f"Times the import ({importing:.1f} s)", "Peak RSS, MiB"], rows)


if __name__ == "__main__":
    accuracy() if "--accuracy" in sys.argv else cost()
