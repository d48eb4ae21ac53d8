"""Scripts that do more than one plain fit(), on two ranks and beside Lightning's own DDP running straight through."""

import contextlib
import copy
import os
import signal
from functools import cache, partial

import cases
import pytorch_lightning as pl
import torch
import toy
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, TensorDataset

from distcore.testing import weight_difference

#: At stage 3, DeepSpeed would otherwise keep all of so small a model whole.
PARTITIONED = {"config": {"zero_optimization": {"stage3_param_persistence_threshold": 20}}}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = toy.network()

    def training_step(self, batch):
        return toy.loss_of(self.layers, batch) / 10

    def validation_step(self, batch):
        self.log("flat", toy.loss_of(self.layers, batch) * 0 + 1)

    test_step = validation_step

    def predict_step(self, batch):
        return self.layers(batch[0])

    def configure_optimizers(self):
        return toy.optimizer_for(self.layers.parameters())


class Plateau(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "flat", "interval": "step", "frequency": 2}]


class TwoSources(Module):
    def training_step(self, batches):
        return sum(Module.training_step(self, batch) for batch in batches if batch is not None)


class TwoReads(Module):
    def training_step(self, dataloader_iter):
        return sum(Module.training_step(self, next(dataloader_iter)[0]) for _ in range(2))


class Distilled(Module):
    """As in BYOL, a frozen copy follows the model."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)

    def training_step(self, batch):
        return super().training_step(batch) + toy.loss_of(self.layers, (batch[0], self.teacher(batch[0])))

    def on_train_batch_start(self, *_):
        for follower, leader in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            follower.data = 0.5 * follower.data + 0.5 * leader.data

    def on_validation_start(self):
        """The teacher is the one that is validated."""
        self.own_weights = [leader.data for leader in self.layers.parameters()]
        for follower, leader in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            leader.data = follower.data.clone()

    def on_validation_end(self):
        for weights, leader in zip(self.own_weights, self.layers.parameters(), strict=True):
            leader.data = weights


def loader(count=48):
    return DataLoader(TensorDataset(*(tensor[:count] for tensor in toy.samples())), 4, shuffle=count > 8)


def trainer_for(preset, **keywords):
    """Without a preset, it is Lightning's own DDP."""
    pl.seed_everything(1, verbose=False)
    if preset is None:
        keywords |= {"strategy": "ddp", "devices": 2, "accelerator": "cpu"}
    elif preset == "deepspeed_stage_3":
        keywords |= cases.strategy_for(preset, deepspeed=PARTITIONED).trainer_kwargs()
    else:
        keywords |= cases.strategy_for(preset).trainer_kwargs()
    return toy.trainer_for(pl, **{"max_epochs": 2, "limit_val_batches": 1} | keywords)


def crash_at_step_5(trainer, *_):
    if trainer.global_step == 5:
        raise ZeroDivisionError


def resumed(preset, make_module, data=loader, patience=100, saves_after_validation=False, **keywords):
    """It is saved at step 4, where a validation is due, and crashes at step 5."""
    folder = toy.OUT / f"sequel {preset} {make_module.__name__} {patience} {saves_after_validation}"

    def fit(callbacks=(), ckpt_path=None):
        saves = ModelCheckpoint(folder, save_last=True, every_n_train_steps=None if saves_after_validation else 4)
        callbacks = [EarlyStopping("flat", patience=patience), saves, *callbacks]
        trainer = trainer_for(preset, callbacks=callbacks, enable_checkpointing=True, val_check_interval=2, **keywords)
        module = make_module()
        trainer.fit(module, data(), loader(8), ckpt_path=ckpt_path)
        return module

    if preset is None:
        return fit()
    with contextlib.suppress(ZeroDivisionError):
        fit([LambdaCallback(on_train_batch_start=crash_at_step_5)])
    return fit(ckpt_path=folder / "last.ckpt")


def preempted(preset):
    """A signal stops it after step 2. The module's own hook at the end of that batch must still count."""

    class Decaying(Module):
        def on_train_batch_end(self, *_):
            self.optimizers().param_groups[0]["lr"] *= 0.5

    def send_signal(trainer, *_):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    folder = toy.OUT / f"sequel preempted {preset}"
    if preset is not None:
        trainer = trainer_for(
            preset, default_root_dir=folder, callbacks=[LambdaCallback(on_train_batch_start=send_signal)]
        )
        with contextlib.suppress(SystemExit):
            trainer.fit(Decaying(), loader())
    module = Decaying()
    trainer_for(preset).fit(module, loader(), ckpt_path=preset and folder / "last.ckpt")
    return module


def refused_resume():
    path = toy.OUT / "two reads.ckpt"
    trainer = trainer_for("ddp", max_steps=1)
    trainer.fit(TwoReads(), loader())
    trainer.save_checkpoint(path)
    trainer_for("ddp").fit(TwoReads(), loader(), ckpt_path=path)


def in_stages(preset):
    """Two Trainers fit and test in turn, and the second saves after its test."""
    module = Module()
    for _ in range(2):
        monitor = LearningRateMonitor(log_momentum=True)
        trainer = trainer_for(preset, max_epochs=1, callbacks=[monitor], logger=pl.loggers.CSVLogger(toy.OUT))
        trainer.fit(module, loader())
        trainer.test(module, loader(8), verbose=False)
    path = toy.OUT / f"stages {preset}.ckpt"
    trainer.save_checkpoint(path)
    return Module.load_from_checkpoint(path)


def uneven_prediction(preset):
    """One rank gets two batches, and the other gets one."""
    trainer_for(preset).predict(Module(), loader(9))


SCRIPTS = {
    "early stopping": partial(resumed, make_module=Module, patience=3),
    "plateau": partial(resumed, make_module=Plateau),
    "plateau saved after its validation": partial(resumed, make_module=Plateau, saves_after_validation=True),
    "combined loaders": partial(
        resumed, make_module=TwoSources, data=lambda: CombinedLoader([loader(), loader(16)], "max_size")
    ),
    "teacher": partial(resumed, make_module=Distilled),
    "preempted": preempted,
    "stages": in_stages,
}


@cache
def expected(script):
    return SCRIPTS[script](None).state_dict()


def compare(script, preset):
    module = SCRIPTS[script](preset)
    weights = {name: toy.whole(parameter) for name, parameter in module.named_parameters()}
    return {"difference": weight_difference(weights, expected(script), type(module)().state_dict())}


def all_cases():
    result = {"sequel dataloader_iter": refused_resume}
    for preset in ("ddp", "fsdp2", "deepspeed_stage_2", "deepspeed_stage_3"):
        result |= {f"sequel {script} {preset}": partial(compare, script, preset) for script in SCRIPTS}
        result[f"sequel uneven prediction {preset}"] = partial(uneven_prediction, preset)
    return result
