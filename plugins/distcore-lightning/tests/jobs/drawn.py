"""Seeded combinations of habits, optimizers and batch sizes under a Trainer. The scripts are in tests/helpers."""

import dataclasses
import os
import sys
from pathlib import Path

import cases
import pytorch_lightning as pl
import toy

from distcore.testing import weight_difference

sys.path.append(str(Path(__file__).parents[4] / "tests" / "helpers"))
import habits

#: Set it higher for a long run.
SEEDS = int(os.environ.get("DISTCORE_TEST_SEEDS", 3))
ENGINE_ONLY = ("compiled", "factory", "recompute", "evaluate", "short_batch", "own_loop", "resume")
#: The habits that each preset refuses, or that call the model outside a step where only a step gathers it.
WITHOUT = {
    "ddp": (),
    "fsdp2": ("branch", "stray_backward", "peek"),
    "deepspeed_stage_1": ("thaw", "add_group", "stray_backward"),
    "deepspeed_stage_2": ("thaw", "add_group", "stray_backward"),
    "deepspeed_stage_3": ("thaw", "add_group", "stray_backward", "branch", "peek"),
}


class Module(pl.LightningModule):
    def __init__(self, script):
        super().__init__()
        self.script, self.network = script, habits.make_model(script)

    def train_dataloader(self):
        count, rank = self.script.accumulation, self.global_rank
        batches = [habits.global_batch(self.script, step) for step in range(habits.STEPS)]
        return iter(
            {key: value[rank::2].chunk(count)[index] for key, value in batch.items()}
            for batch in batches
            for index in range(count)
        )

    def on_train_batch_start(self, batch, index):
        if index % self.script.accumulation == 0:
            habits.before_step(self.script, self.global_step, self.network, self.trainer.optimizers[0], batch)
            self.network.zero_grad()

    def training_step(self, batch):
        return habits.mean_loss(self.script, self.network, batch)

    def configure_optimizers(self):
        optimizer, scheduler = habits.make_optimizer(self.script, self.network)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


def train(preset, seed):
    script = habits.draw(seed, (*ENGINE_ONLY, *WITHOUT[preset]))
    # The Trainer averages the micro-batches' means, and advances a scheduler even on a skipped step.
    kept = tuple(name for name in script.habits if name != "scheduler" or "nan" not in script.habits)
    # torch's fused SGD takes neither a DTensor nor a parameter that joins late.
    optimizer = script.optimizer.replace("fused_sgd", "momentum")
    script = dataclasses.replace(script, habits=kept, optimizer=optimizer, is_padded=False)
    module = Module(script)
    toy.trainer_for(pl, **cases.strategy_for(preset, **script.config).trainer_kwargs()).fit(module)
    initial, expected, _ = habits.plain(script)
    weights = {name: toy.whole(each) for name, each in module.network.named_parameters(remove_duplicate=False)}
    return {"difference": weight_difference(weights, expected, initial)}


def all_cases():
    return {
        f"drawn {preset} {seed}": lambda preset=preset, seed=seed: train(preset, seed)
        for number, preset in enumerate(WITHOUT)
        for seed in range(number * 1000, number * 1000 + SEEDS)
    }
