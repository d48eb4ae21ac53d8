"""The Engine's step time and peak memory, beside the same layout written directly on DeepSpeed. Two ranks.

For time, both run in one pair of processes and take their steps in turn. For memory, each has its own processes.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import in_turn
from measure import DISTCORE, print_table

LAYOUTS = {
    "stage 0": {"zero_stage": 0},
    "stage 1": {"zero_stage": 1},
    "stage 2": {"zero_stage": 2},
    "stage 2, cpu offload": {"zero_stage": 2, "offload": "cpu"},
    "stage 3": {"zero_stage": 3},
    "pipeline": {"pipeline_stage": 2, "micro_batch_num": 4},
}


class Size(NamedTuple):
    layers: int
    width: int
    rows: int
    #: How many steps of each side are timed.
    pairs: int


SIZES = {
    "large": Size(layers=6, width=1024, rows=512, pairs=50),
    "small": Size(layers=4, width=32, rows=32, pairs=60),
    "600 tensors": Size(layers=300, width=16, rows=32, pairs=10),
}


def trainer(side: str, parallel: dict[str, Any], size: Size) -> Callable[[], float]:
    """A function that takes one step and gives the global loss."""
    import deepspeed
    import torch
    from torch.nn import functional

    import distcore

    is_pipeline = "pipeline_stage" in parallel
    sizes = {"global_size": size.rows, "accumulation": 1 if is_pipeline else 2}
    strategy = distcore.get_strategy("deepspeed", {"parallel": parallel, "batch": sizes, "gradient_clipping": 1.0})
    strategy.setup()
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(size.width, size.width), torch.nn.Tanh()) for _ in range(size.layers)]
    inputs, targets = torch.randn(2, size.rows // strategy.plan.parallel.data_parallel, size.width)

    def adam(model: Any) -> Any:
        return torch.optim.Adam(model.parameters(), lr=1e-4)

    if side == "engine":
        engine = strategy.engine(torch.nn.Sequential(*layers), adam, lambda m, x, y: functional.mse_loss(m(x), y))
        return lambda: engine.step(inputs, targets)

    model = (
        deepspeed.PipelineModule(layers, 2, loss_fn=functional.mse_loss)
        if is_pipeline
        else torch.nn.Sequential(*layers)
    )
    direct = deepspeed.initialize(model=model, optimizer=adam(model), config=strategy.native)[0]
    micro_size = strategy.plan.batch.micro_size
    micro_batches = list(zip(inputs.split(micro_size), targets.split(micro_size), strict=True))
    if is_pipeline:
        return lambda: direct.train_batch(iter(micro_batches)).item()

    def step() -> float:
        total = torch.zeros(())
        for x, y in micro_batches:
            total += direct.backward(functional.mse_loss(direct(x), y)).detach()
            direct.step()
        torch.distributed.all_reduce(total)
        return total.item() / strategy.plan.world_size

    return step


def step_times(parallel: dict[str, Any], size: Size) -> in_turn.Times:
    return in_turn.step_times({side: trainer(side, parallel, size) for side in ("direct", "engine")}, size.pairs)


def peak_memory(side: str, parallel: dict[str, Any]) -> float:
    step = trainer(side, parallel, SIZES["large"])
    for _ in range(3):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def on_ranks(*task: str, **variables: str) -> list[Any]:
    command = [DISTCORE, "run", "-n", "2", "--preload", "deepspeed,torch._dynamo", __file__, *task]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=1800)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line.partition("result ")[2]) for line in done.stdout.splitlines() if "result " in line]


def main() -> None:
    for size in SIZES:
        print(f"\n{size}")
        in_turn.print_times(on_ranks("time", size)[0])
    rows = []
    for name in LAYOUTS:
        # With a fixed threshold, freed tensors go back to the system, and the peak no longer depends on chance.
        theirs, ours = (max(on_ranks(side, name, MALLOC_MMAP_THRESHOLD_="65536")) for side in ("direct", "engine"))
        rows.append([name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs - 1:+.1%}"])
    print_table(["layout", "direct MiB", "engine MiB", "target +5%"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "time":
        size = SIZES[sys.argv[2]]
        print("result", json.dumps({name: step_times(parallel, size) for name, parallel in LAYOUTS.items()}))
    else:
        print("result", peak_memory(sys.argv[1], LAYOUTS[sys.argv[2]]))
