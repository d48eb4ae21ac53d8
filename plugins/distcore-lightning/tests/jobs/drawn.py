"""Seeded combinations of habits, optimizers and batch sizes under a Trainer. The scripts are in tests/helpers.

DISTCORE_TEST_SEEDS=FIRST:COUNT draws that many, which go to the presets in turn.
"""

import dataclasses
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import cases
import pytorch_lightning as pl
import torch
import toy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from distcore.testing import weight_difference
from distcore_lightning.layouts.late import LateParameters
from distcore_lightning.trainer.loaders import IndexedLoader
from distcore_lightning.trainer.loop import TrainerLoop
from distcore_lightning.trainer.zero import TrainerZero

sys.path.append(str(Path(__file__).parents[4] / "tests" / "helpers"))
import habits

FIRST, COUNT = map(int, os.environ.get("DISTCORE_TEST_SEEDS", "0:5").split(":"))
#: A Trainer takes no function for its model, and it averages the means of micro-batches, whatever their sizes.
ENGINE_ONLY = ("factory", "short_batch")
#: The habits that each preset refuses, or that call the model outside a step where only a step gathers it.
WITHOUT = {
    "ddp": (),
    "fsdp2": ("branch", "stray_backward", "peek"),
    "deepspeed_stage_1": ("thaw", "add_group", "stray_backward"),
    "deepspeed_stage_2": ("thaw", "add_group", "stray_backward"),
    "deepspeed_stage_3": ("thaw", "add_group", "stray_backward", "branch", "peek", "compiled"),
}


class Module(pl.LightningModule):
    def __init__(self, script, path, first_step=0):
        super().__init__()
        self.script = script
        self.path = path
        self.first_step = first_step
        self.automatic_optimization = "own_loop" not in script.habits
        network = habits.make_model(script)
        if "recompute" in script.habits:
            for block in network.blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self.network = torch.compile(network, backend="eager") if "compiled" in script.habits else network

    def train_dataloader(self):
        count = self.script.accumulation
        rank = self.global_rank
        batches = [habits.global_batch(self.script, step) for step in range(habits.STEPS)]
        micro_batches = [
            {key: value[rank::2].chunk(count)[index] for key, value in batch.items()}
            for batch in batches
            for index in range(count)
        ]
        return DataLoader(micro_batches, batch_size=None)

    val_dataloader = train_dataloader

    def on_train_start(self):
        """A resumed job freezes and thaws again. A group must be added earlier, before the optimizer is loaded."""
        if "add_group" not in self.script.habits:
            for step in range(self.first_step):
                habits.change_what_is_trained(self.script, step, self.network, None)

    def on_train_batch_start(self, batch, index):
        if index % self.script.accumulation == 0:
            habits.before_step(self.script, self.global_step, self.network, self.trainer.optimizers[0], batch)
            self.network.zero_grad()

    def training_step(self, batch, index):
        loss = habits.mean_loss(self.script, self.network, batch)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss / self.script.accumulation)
        if (index + 1) % self.script.accumulation == 0:
            self.clip_gradients(self.optimizers(), self.script.clipping, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()
            if self.lr_schedulers() and (self.global_step, "nan" in self.script.habits) != (2, True):
                self.lr_schedulers().step()

    def on_validation_model_zero_grad(self):
        """With manual optimization, Lightning would discard the gradients of an unfinished window here."""

    def validation_step(self, batch):
        habits.mean_loss(self.script, self.network, batch)

    def on_train_batch_end(self, outputs, batch, index):
        if "resume" in self.script.habits and index + 1 == 3 * self.script.accumulation:
            self.trainer.save_checkpoint(self.path)

    def configure_optimizers(self):
        optimizer, scheduler = habits.make_optimizer(self.script, self.network)
        if "add_group" in self.script.habits:
            for step in range(self.first_step):
                habits.change_what_is_trained(self.script, step, self.network, optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


def fit(preset, module, **keywords):
    script = module.script
    config = script.config if module.automatic_optimization else {}
    options = {"use_distributed_sampler": False}
    if "evaluate" in script.habits:  # every third batch, which may be inside an accumulation window
        options |= {"limit_val_batches": 1, "val_check_interval": 3}
    with torch.compiler.set_stance("force_eager"):  # the habit is the wrapper, and tracing takes seconds
        toy.trainer_for(pl, **cases.strategy_for(preset, **config).trainer_kwargs(), **options).fit(module, **keywords)


def train(preset, script):
    path = toy.OUT / f"drawn-{preset}-{script.seed}.ckpt"
    module = Module(script, path)
    fit(preset, module)
    if "resume" in script.habits:
        module = Module(script, path, first_step=3)
        fit(preset, module, ckpt_path=path)
    initial, expected, _ = habits.plain(script)
    network = getattr(module.network, "_orig_mod", module.network)
    weights = {name: toy.whole(parameter) for name, parameter in network.named_parameters(remove_duplicate=False)}
    return {"difference": weight_difference(weights, expected, initial)}


def crowded(preset):
    """Many habits at once, so that CI meets them under each preset whatever the seeds draw."""
    chosen = ("unused", "thaw", "freeze", "nan", "scheduler", "evaluate", "resume")
    chosen = tuple(habit for habit in chosen if habit not in WITHOUT[preset])
    return train(preset, habits.Script(seed=10**6 + 1, habits=chosen, optimizer="adamw", clipping=0.3, is_padded=False))


def drawn(preset, seed):
    script = habits.draw(seed, (*ENGINE_ONLY, *WITHOUT[preset]))
    # torch's fused SGD takes neither a DTensor nor a parameter that joins late.
    script = dataclasses.replace(script, optimizer=script.optimizer.replace("fused_sgd", "momentum"), is_padded=False)
    try:
        return train(preset, script) | {"script": str(script)}
    except Exception as error:
        raise RuntimeError(script) from error


def broken(preset, habit, fault):
    with fault():
        return train(preset, habits.Script(seed=10**6, habits=(habit,), is_padded=False))


def loss_divided_twice():
    """What Lightning's own DeepSpeedStrategy does."""
    return mock.patch.object(TrainerZero, "backward", TrainerLoop.backward)


def data_read_from_the_start():
    """What Lightning's own resuming does. The checksum is the right one, so that only the weights can tell."""
    skip = IndexedLoader._skip

    def skip_nothing(loader, offset, bookmark):
        skip(loader, 0, bookmark)
        return bookmark["checksum"]

    return mock.patch.object(IndexedLoader, "_skip", skip_nothing)


def all_cases():
    presets = list(WITHOUT)
    chosen = {seed: presets[seed % len(presets)] for seed in range(FIRST, FIRST + COUNT)}
    return {f"drawn {preset} {seed}": partial(drawn, preset, seed) for seed, preset in chosen.items()} | {
        **{f"drawn {preset} crowded": partial(crowded, preset) for preset in presets},
        "broken loss scale": partial(broken, "deepspeed_stage_2", "unused", loss_divided_twice),
        "broken gradient average": partial(
            broken, "ddp", "thaw", partial(mock.patch.object, LateParameters, "average")
        ),
        "broken resume": partial(broken, "ddp", "resume", data_read_from_the_start),
    }
