"""Steps and evaluations so small that the host's share is most of them, beside plain torch, Accelerate and Fabric.

Every side clips, steps AdamW and reports the global loss, on two ranks. The Engine's step includes should_stop().
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Callable

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import torch.distributed as dist
from measure import DISTCORE, print_table
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import distcore
from distcore_torch import TorchStrategy

RANKS = 2
ROWS = 16
CLIP = 1.0
EVALUATED_BATCHES = 50
SECONDS_FOR_A_CASE = 8
Work = Callable[[], float]
#: Each case's preset, width, layers and work.
CASES = {
    "Small step, DDP": ("ddp", 64, 3, "step"),
    "Small step, FSDP2": ("fsdp", 64, 3, "step"),
    "Step of 600 tensors, DDP": ("ddp", 16, 300, "step"),
    "50 small batches evaluated, DDP": ("ddp", 64, 3, "evaluate"),
    "The same, 8 times as wide": ("ddp", 512, 3, "evaluate"),
    "The same, FSDP2": ("fsdp", 512, 3, "evaluate"),
}


class Block(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * super().forward(x).tanh()


def make_model(width: int, layers: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width, width) for _ in range(layers)))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


def loss_fn(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(model(inputs), labels)


def global_mean(value: torch.Tensor) -> float:
    value = value.detach().clone()
    dist.all_reduce(value)
    return value.item() / RANKS


def evaluation_by_hand(model: nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> Work:
    def evaluate() -> float:
        model.eval()
        total = torch.zeros(())
        with torch.no_grad():
            for batch in batches:
                total += loss_fn(model, *batch)
        model.train()
        return global_mean(total / len(batches))

    return evaluate


def by_hand(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], strategy: TorchStrategy, kind: str) -> Work:
    if strategy.plan.parallel.zero_stage:
        for module in (*model.children(), model):
            fully_shard(module, mesh=strategy.native["shard"])
    else:
        model = nn.parallel.DistributedDataParallel(model)
    if kind == "evaluate":
        return evaluation_by_hand(model, [batch] * EVALUATED_BATCHES)
    optimizer = make_optimizer(model)

    def step() -> float:
        loss = loss_fn(model, *batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return global_mean(loss)

    return step


def with_engine(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], strategy: TorchStrategy, kind: str) -> Work:
    engine = strategy.engine(model, make_optimizer, loss_fn, units=Block)
    if kind == "evaluate":
        return lambda: engine.evaluate([batch] * EVALUATED_BATCHES)

    def step() -> float:
        loss = engine.step(*batch)
        strategy.should_stop()
        return loss

    return step


def with_accelerate(
    model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], strategy: TorchStrategy, kind: str
) -> Work:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    if kind == "evaluate":
        return evaluation_by_hand(model, [batch] * EVALUATED_BATCHES)

    def step() -> float:
        loss = loss_fn(model, *batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return global_mean(loss)

    return step


def with_fabric(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], strategy: TorchStrategy, kind: str) -> Work:
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    model, optimizer = fabric.setup(model, make_optimizer(model))
    if kind == "evaluate":
        return evaluation_by_hand(model, [batch] * EVALUATED_BATCHES)

    def step() -> float:
        loss = loss_fn(model, *batch)
        fabric.backward(loss)
        fabric.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        return global_mean(loss)

    return step


SIDES = {"torch": by_hand, "Engine": with_engine, "Accelerate": with_accelerate, "Fabric": with_fabric}


def measure(name: str, rounds: int, clock: Callable[[], float]) -> list[str]:
    preset, width, layers, kind = CASES[name]
    with distcore.get_strategy("torch", {"strategy": preset, "gradient_clipping": CLIP}) as strategy:
        torch.manual_seed(1 + strategy.data_rank)
        batch = torch.randn(ROWS, width), torch.randint(width, (ROWS,))
        names = list(SIDES) if preset == "ddp" else ["torch", "Engine"]  # the peers shard only on accelerators
        sides = {side: SIDES[side](make_model(width, layers), batch, strategy, kind) for side in names}
        samples: dict[str, list[float]] = {side: [] for side in names}
        deadline = time.monotonic() + SECONDS_FOR_A_CASE
        for number in range(rounds):
            if number % 10 == 0 and strategy.broadcast(time.monotonic() > deadline):
                break
            losses = []
            for side in names[number % len(names) :] + names[: number % len(names)]:
                start = clock()
                losses.append(sides[side]())
                samples[side].append(clock() - start)
            assert number > 5 or max(losses) - min(losses) < 1e-3, f"the sides train differently: {losses}"
    plain = samples["torch"]
    ratios = {side: statistics.median(map(float.__truediv__, samples[side], plain)) for side in names[1:]}
    peers = [f"{ratios[side]:.2f}x" if side in ratios else "-" for side in list(SIDES)[1:]]
    return [name, f"{statistics.median(plain) * 1000:.2f} ms", *peers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        flags = [f"--rounds={arguments.rounds}", *(["--cpu-time"] if arguments.cpu_time else [])]
        subprocess.run([DISTCORE, "run", "-n", str(RANKS), "--preload", "torch._dynamo", __file__, *flags], check=True)
        return
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    with distcore.get_strategy("torch", {}) as outermost:
        rows = [measure(name, arguments.rounds, clock) for name in CASES]
        if outermost.is_main:
            print_table(["Work", *SIDES], rows)


if __name__ == "__main__":
    main()
