"""Jobs that are stopped and resumed, and what they tell the launcher."""

import os
import signal
from functools import partial

import cases
import pytorch_lightning as pl
import toy
from scripts import (
    BATCH,
    AddedGroup,
    Habit,
    Module,
    Reordered,
    Scheduled,
    compare,
    fabric_for,
    trainer_for,
    with_warnings,
)


@with_warnings
def fabric_resume(preset, habit=Scheduled, batch=BATCH):
    path = toy.OUT / f"fabric-{preset}.ckpt"
    for script, terms, action in ((Scheduled(), BATCH, "save"), (habit(), batch, "load")):
        fabric = fabric_for(preset, terms)[1]
        network = script.model()
        model, optimizer = fabric.setup(network, script.optimizer(network))
        remainder = getattr(fabric, action)(path, {"model": model, "optimizer": optimizer})
    return {"has_own_keys": any("distcore" in key for key in remainder)}


@with_warnings
def resume_inside_a_window(preset, habit=Scheduled, batch=BATCH, **loader_options):
    """The checkpoint is from the first half of the second epoch's third step."""
    module = Module(Scheduled())
    path = toy.OUT / f"window-{preset}.ckpt"

    def save(outputs, batch, index):
        if (module.current_epoch, index) == (1, 4):
            module.trainer.save_checkpoint(path)

    module.on_train_batch_end = save
    if not path.exists():
        trainer_for(preset, max_epochs=2).fit(module)
    module = Module(habit(), micro_size=batch["micro_size"], **loader_options)
    trainer = trainer_for(preset, batch, max_epochs=3)
    trainer.fit(module, ckpt_path=path)
    return compare(module.network, Scheduled(), epochs=3) | {"steps": trainer.global_step}


def resume_without_an_added_group():
    path = toy.OUT / "added-group.ckpt"
    trainer = trainer_for("fsdp2")
    trainer.fit(Module(AddedGroup()))
    trainer.save_checkpoint(path)
    trainer_for("fsdp2", max_epochs=2).fit(Module(AddedGroup()), ckpt_path=path)
    return {}


def preempted(preset, name):
    """The script knows nothing of signals. One rank gets one before the first step, and again in the second epoch."""
    folder = toy.OUT / f"preempted-{preset}-{name}"
    stops = []

    def send_signal(*_):
        is_due = (len(stops), module.global_step) in ((0, 0), (1, 8))
        if is_due and module.global_rank == 1:
            os.kill(os.getpid(), getattr(signal, name))

    while True:
        module = Module(Scheduled())
        setattr(module, "on_after_backward" if stops else "on_fit_start", send_signal)
        checkpoint = pl.callbacks.ModelCheckpoint(folder, save_top_k=0)
        trainer = trainer_for(preset, max_epochs=3, enable_checkpointing=True, callbacks=[checkpoint])
        try:
            trainer.fit(module, ckpt_path="last")
        except SystemExit as stop:
            stops.append({"step": trainer.global_step, "code": stop.code})
        else:
            return compare(module.network, Scheduled(), epochs=3) | {"stops": stops, "files": os.listdir(folder)}


def reports():
    """What a Trainer tells the launcher."""
    strategy = cases.strategy_for("ddp", batch=BATCH)
    events = []
    activity = strategy.activity
    strategy.heartbeat = lambda step=None: events.append(f"step {step}" if step is not None else "a batch")
    strategy.activity = lambda name: events.append(name) or activity(name)
    trainer = toy.trainer_for(
        pl, **strategy.trainer_kwargs(), limit_train_batches=4, limit_val_batches=1, num_sanity_val_steps=0
    )
    trainer.fit(Module(Habit()))
    trainer.save_checkpoint(toy.OUT / "reports.ckpt")
    return events


def all_cases():
    # This comes first: DeepSpeed's engines leave so much address space reserved that forking can fail after them.
    result = {"resume with workers": partial(resume_inside_a_window, "ddp", num_workers=2, persistent_workers=True)}
    for preset in cases.FAMILIES:
        result |= {
            f"fabric reordered {preset}": partial(fabric_resume, preset, Reordered),
            f"fabric larger batch {preset}": partial(fabric_resume, preset, batch=BATCH | {"accumulation": 3}),
            f"inside a window {preset}": partial(resume_inside_a_window, preset),
            f"reordered {preset}": partial(resume_inside_a_window, preset, Reordered),
        }
    return result | {
        "other micro size": partial(resume_inside_a_window, "ddp", batch={"micro_size": 1, "accumulation": 4}),
        "larger batch on resume": partial(resume_inside_a_window, "ddp", batch=BATCH | {"accumulation": 3}),
        "missing group": resume_without_an_added_group,
        "reports": reports,
        "preempted deepspeed_stage_3": partial(preempted, "deepspeed_stage_3", "SIGUSR1"),
        "preempted fsdp2": partial(preempted, "fsdp2", "SIGUSR1"),
        "preempted ddp": partial(preempted, "ddp", "SIGTERM"),
    }
