"""The job whose checkpoints are in tests/stored. They were written by running this file on two ranks of ce69eab.

Nothing that decides the weights may change here: users' checkpoints of that release must open for ever.
"""

import sys
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import distcore
from distcore.testing import weight_difference

FOLDER = Path(__file__).parents[1] / "stored" / "ce69eab"
PRESETS = ("ddp", "fsdp2", "deepspeed_stage_2")
EPOCHS = 3
SAMPLES = torch.linspace(-2, 2, 24 * 4).view(24, 4).sin()
#: The epoch and the batch after which the checkpoint was saved: the first half of that epoch's second update.
SAVED_AFTER = (1, 2)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        for parameter in self.parameters():
            parameter.data = torch.linspace(-1, 0.5, parameter.numel()).view_as(parameter)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch[:, :3]), batch[:, 3:])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(preset, module, **keywords):
    strategy = distcore.get_strategy("lightning", {"strategy": preset, "batch": {"micro_size": 2, "accumulation": 2}})
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(**strategy.trainer_kwargs(), **quiet, max_epochs=EPOCHS)
    sampler = DistributedSampler(SAMPLES, 2, trainer.global_rank)
    trainer.fit(module, DataLoader(SAMPLES, 2, sampler=sampler), **keywords)
    return trainer


def write(preset):
    module = Module()

    def save(outputs, batch, index):
        if (module.current_epoch, index) == SAVED_AFTER:
            module.trainer.save_checkpoint(f"{preset}.ckpt")

    module.on_train_batch_end = save
    fit(preset, module)


def plain_weights():
    module = Module()
    (optimizer,), (schedule,) = module.configure_optimizers()
    for epoch in range(EPOCHS):
        order = torch.randperm(len(SAMPLES), generator=torch.Generator().manual_seed(epoch))
        for batch in SAMPLES[order].split(8):
            optimizer.zero_grad()
            module.training_step(batch).backward()
            optimizer.step()
            schedule["scheduler"].step()
    return module.state_dict()


def resume(preset):
    import toy

    module = Module()
    first_steps = []
    module.on_train_start = lambda: first_steps.append(module.global_step)
    trainer = fit(preset, module, ckpt_path=FOLDER / f"{preset}.ckpt")
    weights = {name: toy.whole(parameter) for name, parameter in module.named_parameters()}
    difference = weight_difference(weights, plain_weights(), Module().state_dict())
    return {"difference": difference, "first step": first_steps[0], "last step": trainer.global_step}


def all_cases():
    return {f"stored {preset}": partial(resume, preset) for preset in PRESETS}


if __name__ == "__main__":
    for name in sys.argv[1:] or PRESETS:
        write(name)
