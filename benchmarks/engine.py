"""Step time and peak memory of the Engine, beside the same layout written directly on torch.

Both sides accumulate, clip, step AdamW and report the global loss, on two ranks. Their steps alternate in one job.
Memory is measured in a job for each side: the largest growth of a rank's resident set once it has joined.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch._dynamo
import torch.distributed as dist
from measure import difference, print_table
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import distcore
from distcore_torch import TorchStrategy

RANKS = 2
WIDTH = 384
BLOCKS = 4
ROWS = 512
CLIP = 0.1
LAYOUTS = {
    "DDP": {},
    "ZeRO-1": {"zero_stage": 1},
    "FSDP2": {"zero_stage": 3},
    "Tensor parallel": {"model_parallel": 2},
    "Pipeline": {"pipeline_stage": 2},
}
Step = Callable[[torch.Tensor, torch.Tensor], float]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu())


def build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def through_engine(layout: str, strategy: TorchStrategy) -> Step:
    return strategy.engine(
        build(),
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model, x, y: mse_loss(model(x), y),
        units=Block,
        tensor_plan={"*.up": "colwise", "*.down": "rowwise"},
    ).step


def direct(layout: str, strategy: TorchStrategy) -> Step:
    if layout == "Pipeline":
        return direct_pipeline()
    model = build()
    mesh = init_device_mesh("cpu", (RANKS,))
    if layout == "FSDP2":
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    elif layout == "Tensor parallel":
        parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if layout == "ZeRO-1":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> float:
        total = torch.zeros(())
        for number, (x, y) in enumerate(zip(inputs.chunk(2), targets.chunk(2), strict=True)):
            with model.no_sync() if number == 0 and hasattr(model, "no_sync") else nullcontext():
                loss = mse_loss(model(x), y) / 2
                loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item() / RANKS

    return step


def direct_pipeline() -> Step:
    rank = dist.get_rank()
    size = BLOCKS // RANKS
    model = build()[rank * size : (rank + 1) * size]
    schedule = Schedule1F1B(PipelineStage(model, rank, RANKS, torch.device("cpu")), 2, mse_loss)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> float:
        losses: list[torch.Tensor] = []
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        sums = torch.tensor([norm**2, sum(loss.item() for loss in losses) / 2])
        dist.all_reduce(sums)
        nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, sums[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return sums[1].item()

    return step


def batch_for(strategy: TorchStrategy) -> torch.Tensor:
    data = torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(1))
    return data.chunk(strategy.plan.parallel.data_parallel, dim=1)[strategy.data_rank]


def step_times(layout: str, strategy: TorchStrategy, rounds: int, clock: Callable[[], float]) -> list[str]:
    """Each side's median, and their difference."""
    sides = [direct(layout, strategy), through_engine(layout, strategy)]
    batch = batch_for(strategy)
    samples = []
    for number in range(rounds + 2):
        seconds = [0.0, 0.0]
        losses = [0.0, 0.0]
        for side in (number % 2, 1 - number % 2):
            dist.barrier()
            start = clock()
            losses[side] = sides[side](*batch)
            seconds[side] = clock() - start
        assert number > 2 or abs(losses[0] / losses[1] - 1) < 1e-3, f"the two sides train differently: {losses}"
        samples.append([strategy.all_reduce(own, "max") for own in seconds])
    theirs, ours = zip(*samples[2:], strict=True)
    return [*(f"{statistics.median(side) * 1000:.0f} ms" for side in (theirs, ours)), difference(ours, theirs)]


def peak_memory(layout: str, strategy: TorchStrategy, side: Callable[[str, TorchStrategy], Step]) -> float:
    def mebibytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    strategy.describe()  # it imports pydantic, whose 9 MiB do not grow with the model
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # a fixed mmap threshold, so that a freed tensor leaves the resident set
    start = mebibytes("VmRSS")
    step = side(layout, strategy)
    batch = batch_for(strategy)
    for _ in range(3):
        step(*batch)
    return strategy.all_reduce(mebibytes("VmHWM") - start, "max")


def on_ranks(measure: Callable[..., Any], layout: str, *arguments: Any) -> Any:
    """Rank 0's result. The ranks are forked, so that torch is imported once for the whole benchmark."""
    context = multiprocessing.get_context("fork")
    port = distcore.free_port()
    results = context.SimpleQueue()
    config = {
        "parallel": LAYOUTS[layout],
        "batch": {"global_size": ROWS, "accumulation": 1 if layout == "Pipeline" else 2},
        "gradient_clipping": CLIP,
        "resources": {"accelerator": "cpu"},
    }

    def main(rank: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        with distcore.get_strategy("torch", config) as strategy:
            result = measure(layout, strategy, *arguments)
        if rank == 0:
            results.put(result)

    processes = [context.Process(target=main, args=(rank,)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(f"{layout} failed")
    return results.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    rows = []
    for layout in LAYOUTS:
        times = on_ranks(step_times, layout, arguments.rounds, clock)
        plain, engine = (on_ranks(peak_memory, layout, side) for side in (direct, through_engine))
        rows.append([layout, *times, f"{plain:.0f} MiB", f"{engine:.0f} MiB", f"{engine / plain - 1:+.1%}"])
    header = ["Step, torch", "Step, Engine", "Target: +2%", "Memory, torch", "Memory, Engine", "Target: +5%"]
    print_table(["Layout", *header], rows)


if __name__ == "__main__":
    main()
