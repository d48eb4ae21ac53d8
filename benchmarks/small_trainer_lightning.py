"""A Trainer on a model so small that the host's share is most of a step, beside Lightning's own strategy.

The sides take turns in one job, with a whole ``fit()`` each. A fit's figure is its median step, data loading included.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import time
import warnings
from collections.abc import Callable
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import pytorch_lightning as pl
import torch
from measure import DISTCORE, print_table
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import distcore

WIDTH = 64
LAYERS = 3
ROWS = 16
STEPS = 100
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
#: For each number of ranks, each case's config.
CASES: dict[int, dict[str, dict[str, Any]]] = {
    1: {"One device": {}},
    2: {
        "DDP": {"strategy": "ddp"},
        "DDP, clipped, accumulating 2": {"strategy": "ddp", "gradient_clipping": 1.0, "batch": {"accumulation": 2}},
        "FSDP2": {"strategy": "fsdp2"},
    },
}


class Model(pl.LightningModule):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
        self.clock = clock
        self.times: list[float] = []
        self.last_loss = torch.zeros(())

    def on_before_zero_grad(self, optimizer: object) -> None:
        self.times.append(self.clock())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.last_loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        return self.last_loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class ShardedModel(Model):
    """What Lightning's own strategy leaves to the script."""

    def configure_model(self) -> None:
        for layer in (*self.layers, self.layers):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def fit(config: dict[str, Any], is_ours: bool, clock: Callable[[], float]) -> tuple[float, float]:
    """The median step's seconds, and the last loss."""
    strategy = distcore.get_strategy("lightning", config)
    keywords = strategy.trainer_kwargs()
    model = Model(clock)
    if not is_ours and config.get("strategy") == "fsdp2":
        keywords["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        model = ShardedModel(clock)
    elif not is_ours:
        keywords["strategy"] = config.get("strategy", "auto")
    samples = STEPS * ROWS * strategy.plan.world_size * keywords.get("accumulate_grad_batches", 1)
    loader = DataLoader(TensorDataset(*torch.randn(2, samples, WIDTH)), ROWS)
    pl.Trainer(**keywords, **QUIET, max_epochs=1).fit(model, loader)
    return statistics.median(end - start for start, end in itertools.pairwise(model.times)), model.last_loss.item()


def measure(name: str, config: dict[str, Any], rounds: int, clock: Callable[[], float]) -> list[str]:
    stock = []
    ratios = []
    for number in range(rounds):
        order = (True, False) if number % 2 == 0 else (False, True)
        results = {is_ours: fit(config, is_ours, clock) for is_ours in order}
        ours, our_loss = results[True]
        theirs, their_loss = results[False]
        assert abs(our_loss - their_loss) < 1e-4, "the sides do not train alike"
        stock.append(theirs)
        ratios.append(ours / theirs)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [name, f"{statistics.median(stock) * 1000:.2f} ms", f"{statistics.median(ratios):.2f}x", spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        flags = [f"--rounds={arguments.rounds}", *(["--cpu-time"] if arguments.cpu_time else [])]
        for ranks in CASES:
            launcher = [DISTCORE, "run", "-n", str(ranks), "--preload", "pytorch_lightning,torch._dynamo"]
            subprocess.run([*launcher, __file__, *flags], check=True)
        return
    warnings.simplefilter("ignore")
    for logger in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    environment = distcore.get_environment()
    rows = [measure(name, config, arguments.rounds, clock) for name, config in CASES[environment.world_size].items()]
    if environment.global_rank == 0:
        print_table(["Layout", "Lightning", "distcore", "over the rounds"], rows)


if __name__ == "__main__":
    main()
