"""The step time of a Trainer with distcore's strategy, beside a Trainer with Lightning's own. Two ranks.

Both run in one pair of processes. Each ``fit()`` has a thread, and only one of the threads runs at a time.
"""

from __future__ import annotations

import copy
import itertools
import queue
import threading
from typing import Any

import in_turn
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import distcore

LAYERS = 6
WIDTH = 1024
ROWS = 512
ACCUMULATION = 2
CLIPPING = 0.01
ROUNDS = 60
#: Without clipping, the check for gradients that are not finite has to measure their norm itself.
CASES = {
    "DDP": ("ddp", CLIPPING),
    "DDP, unclipped": ("ddp", None),
    "FSDP2": ("fsdp2", CLIPPING),
    "ZeRO stage 2": ("deepspeed_stage_2", CLIPPING),
}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Model(pl.LightningModule):
    """Before each update, it waits for its turn."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))
        self.batch = tuple(torch.randn(2, ROWS // 2 // ACCUMULATION, WIDTH))
        self.last_loss = torch.zeros(())
        self.turns: queue.Queue[None] = queue.Queue()
        self.losses: queue.Queue[float] = queue.Queue()

    def on_train_batch_start(self, batch: object, index: int) -> None:
        if index % ACCUMULATION == 0:
            self.losses.put(self.last_loss.item())
            self.turns.get()

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.last_loss = loss.detach()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


class ShardedModel(Model):
    """What Lightning's own strategy leaves to the script."""

    def configure_model(self) -> None:
        for layer in (*self.layers, self.layers):  # without a root, FSDP2 would keep every layer gathered
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's own refuses a CPU. distcore's Trainer has already started DeepSpeed's runtime."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self) -> None:
        self.set_world_ranks()


class ModelForDeepSpeed(Model):
    """Lightning's own strategy divides the loss by the accumulation, and so does DeepSpeed."""

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return super().training_step(batch) * ACCUMULATION


def start_fit(model: Model, **keywords: Any) -> in_turn.Step:
    trainer = pl.Trainer(**keywords, **QUIET, max_epochs=1)
    threading.Thread(target=trainer.fit, args=(model, itertools.repeat(model.batch)), daemon=True).start()
    model.losses.get(timeout=60)

    def step() -> float:
        model.turns.put(None)
        return model.losses.get(timeout=60)

    return step


def step_times(preset: str, clipping: float | None) -> in_turn.Times:
    config = {"strategy": preset, "batch": {"accumulation": ACCUMULATION}, "gradient_clipping": clipping}
    keywords = distcore.get_strategy("lightning", config).trainer_kwargs()
    settings = copy.deepcopy(getattr(keywords["strategy"], "config", None))  # fit() adds keys that Lightning refuses
    ours = start_fit(Model(), **keywords)
    if preset == "ddp":
        theirs = start_fit(Model(), **keywords | {"strategy": DDPStrategy()})
    elif preset.startswith("deepspeed"):
        native = DeepSpeedOnCpu(config=settings)
        theirs = start_fit(ModelForDeepSpeed(), **keywords | {"strategy": native})
    else:
        sharding = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        theirs = start_fit(ShardedModel(), **keywords | {"strategy": sharding})
    return in_turn.step_times({"Lightning": theirs, "distcore": ours}, ROUNDS)


if __name__ == "__main__":
    in_turn.main(__file__, "pytorch_lightning", lambda: {name: step_times(*case) for name, case in CASES.items()})
