"""A Trainer that is stopped and resumed, beside one that runs through: the same samples, and the same weights."""

import contextlib
import os
import pickle
import random
import signal
import sys
from functools import partial
from unittest import mock

import pytorch_lightning as pl
import stored
import torch
import toy
from cases import strategy_for
from scripts import with_warnings
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import distcore
from distcore.testing import weight_difference

SAMPLES = torch.arange(32.0)[:, None]
EPOCHS = 3


class Stream(IterableDataset):
    """This rank's share, in an order that it draws as it goes."""

    def __init__(self, draw=random):
        self.draw = draw

    def __iter__(self):
        environment = distcore.get_environment()
        left = list(SAMPLES[environment.global_rank :: environment.world_size])
        while left:
            yield left.pop(self.draw.randrange(len(left)))


class StatefulStream(IterableDataset):
    """Each rank's state says which samples are its own, so rank 0's would not do for another."""

    left = None

    def __iter__(self):
        environment = distcore.get_environment()
        self.left = self.left or list(range(len(SAMPLES)))[environment.global_rank :: environment.world_size]
        while self.left:
            yield SAMPLES[self.left.pop()]

    def state_dict(self):
        return {"left": list(self.left or ())}

    def load_state_dict(self, state):
        self.left = list(state["left"])


LOADERS = {
    "shuffled": lambda size: DataLoader(SAMPLES, size, shuffle=True),
    "workers": lambda size: DataLoader(SAMPLES, size, shuffle=True, num_workers=1, persistent_workers=True),
    "own generator": lambda size: DataLoader(SAMPLES, size, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda size: DataLoader(SAMPLES, size, sampler=WeightedRandomSampler(SAMPLES[:, 0] + 1, 32, False)),
    "stream": lambda size: DataLoader(Stream(), size),
    "stateful": lambda size: StatefulDataLoader(SAMPLES, size),
    "stateful stream": lambda size: StatefulDataLoader(StatefulStream(), size),
    "two loaders": lambda size: [DataLoader(SAMPLES, size, shuffle=True), DataLoader(SAMPLES[:10], size, shuffle=True)],
    "unrepeatable": lambda size: DataLoader(Stream(random.SystemRandom()), size),
}
AT_AN_EPOCHS_END = ("saved before the last validation", "saved before and after the last validation")


class Module(pl.LightningModule):
    """It has dropout, both kinds of scheduler, and the question that makes Lightning create the loaders early."""

    def __init__(self, interval="step"):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.interval = interval
        self.seen = {}

    def training_step(self, batch, index):
        inputs = torch.cat(batch) if isinstance(batch, list) else batch
        self.seen[f"{self.current_epoch} {index}"] = inputs.flatten().int().tolist()
        return (self.layers(inputs / 32) - 1).square().mean()

    def validation_step(self, batch):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        _ = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)
        if self.interval == "plateau":
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        else:
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        interval = self.interval.replace("plateau", "epoch")
        return [optimizer], [{"scheduler": scheduler, "interval": interval, "monitor": "flat"}]


def fit(preset, loader, seed=1, accumulation=2, interval="step", ckpt_path=None, exact_resume=True, **keywords):
    """Without a preset, it is Lightning's own Trainer."""
    if preset is None:
        keywords |= {"accumulate_grad_batches": accumulation}
    else:
        strategy = distcore.get_strategy("lightning", {"strategy": preset, "batch": {"accumulation": accumulation}})
        keywords |= strategy.trainer_kwargs(exact_resume=exact_resume)
    trainer = toy.trainer_for(pl, **{"max_epochs": EPOCHS, "limit_val_batches": 1} | keywords)
    pl.seed_everything(1, verbose=False)  # the seed of the sampler that Lightning adds
    torch.manual_seed(seed)
    random.seed(seed + trainer.global_rank)
    module = Module(interval)
    with mock.patch("pytorch_lightning.strategies.ddp.reset_seed"):
        trainer.fit(module, LOADERS[loader](2), DataLoader(SAMPLES, 16), ckpt_path=ckpt_path)
    return trainer


def weights_of(trainer):
    return {name: toy.whole(parameter) for name, parameter in trainer.lightning_module.named_parameters()}


def after_batch(epoch, index, action):
    def call(trainer, module, outputs, batch, batch_index):
        if (trainer.current_epoch, batch_index) == (epoch, index):
            action(trainer)

    return pl.callbacks.LambdaCallback(on_train_batch_end=call)


def after_last_batch(epoch, action):
    def call(trainer, *_):
        if trainer.current_epoch == epoch and trainer.is_last_batch:
            action(trainer)

    return pl.callbacks.LambdaCallback(on_train_batch_end=call)


def stop_and_save(way, run, path):
    """Each way leaves a checkpoint at ``path``, and returns the Trainer."""
    if way == "saved inside a window":
        return run(callbacks=[after_batch(1, 4, lambda trainer: trainer.save_checkpoint(path))])
    if way == "saved after the last batch":
        save = pl.callbacks.LambdaCallback(on_validation_end=lambda trainer, _: trainer.save_checkpoint(path))
        return run(callbacks=[save], max_epochs=2, num_sanity_val_steps=0)
    if way == "saved before the last validation":
        return run(callbacks=[after_last_batch(1, lambda trainer: trainer.save_checkpoint(path))])
    if way == "saved before and after the last validation":
        first = path.with_suffix(".first")
        trainer = stop_and_save("saved before the last validation", run, first)
        stop_and_save("saved after the last batch", partial(run, ckpt_path=first, seed=3), path)
        return trainer
    if way == "saved by ModelCheckpoint":
        callback = pl.callbacks.ModelCheckpoint(path.parent, path.stem, enable_version_counter=False)
        return run(callbacks=[callback], enable_checkpointing=True, max_epochs=2)
    if way == "saved after a validation":

        def save(trainer, module):
            if trainer.current_epoch == 1 and not path.exists():
                trainer.save_checkpoint(path)

        return run(callbacks=[pl.callbacks.LambdaCallback(on_validation_end=save)])
    if way == "crashed":
        save = pl.callbacks.OnExceptionCheckpoint(path.parent, path.stem)
        trainers = []
        with contextlib.suppress(ZeroDivisionError):
            run(
                callbacks=[after_batch(1, 4, lambda trainer: trainers.append(trainer) or 1 / 0), save],
                enable_checkpointing=True,
            )
        return trainers[0]
    if way == "should_stop":
        trainer = run(callbacks=[after_batch(1, 2, lambda trainer: setattr(trainer, "should_stop", True))])
    else:
        trainer = run(max_steps=3)
    trainer.save_checkpoint(path)
    return trainer


@with_warnings
def resume(preset, loader, way, **keywords):
    path = toy.OUT / f"{preset} {loader} {way}.ckpt"
    run = partial(fit, preset, loader, **keywords)
    whole = fit(None if preset == "auto" else preset, loader, **keywords)
    before = stop_and_save(way, run, path).lightning_module.seen
    # A limit on the steps puts Lightning's own resuming on another path. Another seed must change nothing.
    resumed = run(ckpt_path=path, seed=2, max_steps=1000)
    after = resumed.lightning_module.seen
    torch.manual_seed(1)
    return {
        "difference": weight_difference(weights_of(resumed), weights_of(whole), Module().state_dict()),
        "has_same_samples": before | after == whole.lightning_module.seen,
        "missing steps": whole.global_step - resumed.global_step,
        "first batch": next(iter(after)),
    }


@with_warnings
def accepted():
    path = toy.OUT / "accepted.ckpt"
    stop_and_save("max_steps", partial(fit, "auto", "unrepeatable"), path)
    return {"steps": fit("auto", "unrepeatable", ckpt_path=path, exact_resume=False).global_step}


@with_warnings
def without_a_position():
    """As in the checkpoints of distcore 0.1."""
    path = toy.OUT / "no position.ckpt"
    stop_and_save("max_steps", partial(fit, "auto", "shuffled"), path)
    checkpoint = torch.load(path, weights_only=True)
    del checkpoint["distcore"]["position"]
    torch.save(checkpoint, path)
    return {"steps": fit("auto", "shuffled", ckpt_path=path).global_step}


def requeued(name, second_arguments=(), **keywords):
    """With the default logger. The first run is stopped, the second finishes, and the third is a new one."""
    starts = []

    def stop_once(trainer):
        if len(starts) == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def run():
        note = pl.callbacks.LambdaCallback(on_train_start=lambda trainer, _: starts.append(trainer.global_step))
        options = {"logger": True, "enable_checkpointing": True, "default_root_dir": toy.OUT / name} | keywords
        fit("auto", "shuffled", ckpt_path="last", callbacks=[note, after_batch(0, 5, stop_once)], **options)

    try:
        run()
    except SystemExit:
        with mock.patch.object(sys, "argv", [*sys.argv, *second_arguments]):
            run()
    with mock.patch("distcore_lightning.trainer.last_checkpoint._finished_fits", 0):
        run()
    return {"first steps": starts}


def stored_on_one_rank(preset, saved_under=None):
    """The two ranks' checkpoint, with the same global batch."""
    strategy = distcore.get_strategy("lightning", {"strategy": preset, "batch": {"micro_size": 2, "accumulation": 4}})
    module = stored.Module()
    loader = DataLoader(stored.SAMPLES, 2, sampler=DistributedSampler(stored.SAMPLES, 1, 0))
    trainer = toy.trainer_for(pl, **strategy.trainer_kwargs(), max_epochs=stored.EPOCHS)
    trainer.fit(module, loader, ckpt_path=stored.FOLDER / f"{saved_under or preset}.ckpt")
    return {"difference": weight_difference(weights_of(trainer), stored.plain_weights(), stored.Module().state_dict())}


def on_one_device():
    cases = {
        f"resumed {loader}, {way}": partial(resume, "auto", loader, way)
        for loader in LOADERS
        for way in ("saved inside a window", "should_stop", "max_steps", "saved by ModelCheckpoint", *AT_AN_EPOCHS_END)
    }
    for way in ("saved by ModelCheckpoint", "saved after the last batch", "should_stop", *AT_AN_EPOCHS_END):
        cases[f"resumed plateau, {way}"] = partial(resume, "auto", "shuffled", way, interval="plateau", accumulation=1)
    shuffled = partial(resume, "auto", "shuffled")
    return cases | {
        "resumed after a crash": partial(shuffled, "crashed"),
        "resumed after a validation": partial(shuffled, "saved after a validation", val_check_interval=0.5),
        "resumed with a progress bar": partial(shuffled, "max_steps", enable_progress_bar=True, logger=True),
        "resumed with reloading": partial(shuffled, "should_stop", reload_dataloaders_every_n_epochs=1),
        "resumed with a limit": partial(resume, "auto", "stream", "should_stop", limit_train_batches=6),
        "resumed inexactly": accepted,
        "resumed without a position": without_a_position,
        "requeued": partial(requeued, "requeued"),
        "requeued without checkpointing": partial(requeued, "bare", enable_checkpointing=False),
        "requeued with other arguments": partial(requeued, "sweep", second_arguments=["--lr=1"]),
    }


def pickled_in_mid_epoch(preset):
    """As when a worker is spawned for a dataset that refers to its data module, and so to the Trainer."""
    sizes = []
    module = Module()
    trainer = toy.trainer_for(pl, **strategy_for(preset).trainer_kwargs(), callbacks=[Pickler(sizes)])
    trainer.fit(module, LOADERS["shuffled"](8))
    return {"pickles": len(sizes)}


class Pickler(pl.Callback):
    def __init__(self, sizes):
        self.sizes = sizes

    def on_train_batch_end(self, trainer, *_):
        self.sizes.append(len(pickle.dumps(trainer)))


def on_another_world_size():
    cases = {f"one rank {preset}": partial(stored_on_one_rank, preset) for preset in stored.PRESETS}
    return cases | {"one rank ddp from fsdp2": partial(stored_on_one_rank, "ddp", "fsdp2")}


def on_two_ranks():
    cases = {
        f"resumed {preset} {loader}": partial(resume, preset, loader, way)
        for preset in ("ddp", "fsdp2", "deepspeed_stage_2")
        for loader, way in (("weighted", "should_stop"), ("stream", "max_steps"))
    }
    return cases | {
        "pickled on two ranks": partial(pickled_in_mid_epoch, "ddp"),
        "resumed ddp stateful stream": partial(resume, "ddp", "stateful stream", "saved inside a window"),
        "resumed fsdp2 shuffled": partial(resume, "fsdp2", "shuffled", AT_AN_EPOCHS_END[0], interval="plateau"),
        "resumed deepspeed_stage_3 shuffled": partial(resume, "deepspeed_stage_3", "shuffled", "should_stop"),
    }
