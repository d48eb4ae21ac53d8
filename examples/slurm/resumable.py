"""Fit a small network, and carry on where it stopped when Slurm requeues the job.

distcore submit --to slurm --wait -c examples/slurm/job.yaml examples/slurm/resumable.py runs/demo
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import distcore


def batch_for(step: int, strategy: distcore.Strategy) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share. It depends only on the step, so a resumed job sees the data that it would have seen."""
    inputs = torch.randn(strategy.plan.batch.global_size, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs.chunk(strategy.plan.parallel.data_parallel)[strategy.data_rank]
    return inputs, inputs.sum(1, keepdim=True).sin()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the checkpoint and the weights; every node must see it")
parser.add_argument("--steps", type=int, default=2000)
arguments = parser.parse_args()

with distcore.get_strategy() as strategy:
    torch.manual_seed(0)
    engine = strategy.prepare(
        nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)),
        lambda model: torch.optim.Adam(model.parameters(), lr=1e-2),
        lambda model, inputs, targets: nn.functional.mse_loss(model(inputs), targets),
    )
    report = print if strategy.is_main else lambda text: None
    engine.load(arguments.folder / "checkpoint", missing_ok=True)
    report(f"starting at step {engine.steps} on {strategy.plan.world_size} ranks")
    while engine.steps < arguments.steps:
        if strategy.should_stop():
            engine.save(arguments.folder / "checkpoint")
            report(f"stopped at step {engine.steps}")
            break
        loss = engine.step(*batch_for(engine.steps, strategy))
        if engine.steps % 20 == 0:
            report(f"step {engine.steps}: loss {loss:.4f}")
    else:
        report(f"wrote {engine.export(arguments.folder)}")
