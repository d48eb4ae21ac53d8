"""Jobs that the Engine's own check must stop, and jobs that it must let be."""

import copy
import itertools
import math
import os
import sys
import warnings
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import toy
from schedulefree import RAdamScheduleFree
from small import LAYOUTS
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import distcore
from distcore_torch.engine.zero1 import Owners
from distcore_torch.guards import gradients

NUMBERS = itertools.count()


def sgd(model, rate=0.1):
    return torch.optim.SGD(model.parameters(), lr=rate)


def train(engine, steps=3):
    for _ in range(steps):
        engine.step(toy.share(engine.strategy, toy.global_batch(engine.steps % 2)))


def run(layout, script=train, make_optimizer=sgd, loss_fn=toy.loss_fn):
    """The error, the steps that were made, the warnings, and whether there is a save."""
    folder = os.path.join(sys.argv[1], f"save {next(NUMBERS)}")
    with toy.strategy_for(LAYOUTS[layout]) as strategy, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", distcore.DistcoreWarning)
        engine = strategy.engine(toy.seeded(), make_optimizer, loss_fn, **toy.KEYWORDS)

        def train_and_save():
            script(engine)
            engine.save(folder)

        error = toy.refusal(train_and_save)
    said = [str(warning.message) for warning in caught if warning.category is distcore.DistcoreWarning]
    return {"error": error, "steps": engine.steps, "warnings": said, "is_saved": os.path.exists(folder)}


def with_patch(layout, owner, name, replacement):
    with mock.patch.object(owner, name, replacement):
        return run(layout)


def nothing(*arguments, **keywords):
    pass


def ddp_that_does_not_average(ddp, *arguments, initialise=nn.parallel.DistributedDataParallel.__init__, **keywords):
    initialise(ddp, *arguments, **keywords)
    ddp.register_comm_hook(None, noop_hook)
    ddp.register_comm_hook = nothing


def edit_one_rank(engine):
    train(engine, 5)
    if dist.get_rank() == 1:
        engine.model.blocks[1].norm.bias.data[3] += 1e-4 if engine.strategy.data_rank else 0.1


def feed_by_global_rank(engine, after):
    train(engine, after)
    engine.step(toy.global_batch(dist.get_rank()))


def stop_updating_after_a_save(engine):
    train(engine, 4)
    engine.save(os.path.join(sys.argv[1], "earlier"))
    engine.optimizer.step = nothing
    train(engine, 2)
    engine.save(os.path.join(sys.argv[1], "earlier"))
    train(engine, 5)


def turned_off(engine):
    engine.self_check = False
    edit_one_rank(engine)


def long_warm_up(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 6))


def waits_by_itself(model):
    optimizer = RAdamScheduleFree(model.parameters())
    optimizer.train()
    return optimizer


class Resting(torch.optim.Adam):
    """It takes back the updates that ``is_resting`` names by their number."""

    def __init__(self, model, is_resting):
        super().__init__(model.parameters(), lr=0.01)
        self.is_resting = is_resting
        self.updates = 0

    @torch.no_grad()
    def step(self):
        self.updates += 1
        weights = {parameter: parameter.clone() for parameter in self.param_groups[0]["params"]}
        super().step()
        if self.is_resting(self.updates):
            for parameter, before in weights.items():
                parameter.copy_(before)


def resting(is_resting):
    return run("ddp", partial(train, steps=18), partial(Resting, is_resting=is_resting))


def no_gradient(model, batch):
    total, count = toy.loss_fn(model, batch)
    return total * 0, count


def not_finite(model, batch):
    total, count = toy.loss_fn(model, batch)
    return total * math.nan, count


def edits_its_labels(model, batch):
    loss = toy.loss_fn(model, {"tokens": batch["tokens"], "labels": batch["labels"].clone()})
    batch["labels"].zero_()
    return loss


def own_buffers_and_frozen_weights(engine):
    engine.model.blocks[2].noise.fill_(dist.get_rank())
    engine.model.blocks[0].norm.weight.data += 1e-3 * dist.get_rank()
    train(engine, 3)


def reads_between_checks():
    reads = []
    with toy.strategy_for(LAYOUTS["tensor"]) as strategy:
        engine = strategy.engine(toy.seeded(), sgd, toy.loss_fn, **toy.KEYWORDS)
        backend = engine._backend
        with mock.patch.object(backend, "value_chunks", wraps=backend.value_chunks) as spy:
            for step in range(1, 10):
                spy.reset_mock()
                train(engine, 1)
                if spy.called:
                    reads.append(step)
                if step == 6:
                    engine.save(os.path.join(sys.argv[1], "between"))
    return reads


class Statistics(nn.Module):
    """Changes its buffers in place, through ``data``, and by replacing one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("bank", torch.zeros(1 << 19))
        self.register_buffer("mask", torch.ones(1 << 19))

    def forward(self, x):
        self.peak = torch.maximum(self.peak, x.detach().max())
        self.bank.data[:4] += x.detach().mean(0)
        return x * self.mask[:4]


def skipped_step(layout, fused=False, by_hand=False):
    """The names of this rank's buffers that a step with a NaN has changed, and that the next step has."""

    def loss_fn(model, x):
        return model(x).square().mean()

    def changed_by(x):
        before = copy.deepcopy(dict(engine.model.named_buffers()))
        if by_hand:
            engine.backward(loss_fn(engine.model, x))
            engine.update()
        else:
            engine.step(x)
        return sorted(name for name, buffer in engine.model.named_buffers() if not buffer.equal(before[name]))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), Statistics(), nn.Linear(4, 4))
    with toy.strategy_for(LAYOUTS[layout]) as strategy, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine = strategy.engine(model, lambda model: torch.optim.Adam(model.parameters(), fused=fused), loss_fn)
        good = torch.randn(8, 4)
        bad = good.clone()
        if strategy.data_rank == 0:
            bad[0, 0] = math.nan
        first = changed_by(bad)
        applied = changed_by(good)
        for _ in range(3):
            changed_by(good)
        return {"first": first, "applied": applied, "later": changed_by(bad)}


toy.report(
    {
        "no broadcast": partial(with_patch, "zero1", Owners, "broadcast", nothing),
        "no average": partial(
            with_patch, "ddp", nn.parallel.DistributedDataParallel, "__init__", ddp_that_does_not_average
        ),
        "no sum of tied gradients": partial(with_patch, "pipeline", gradients, "all_reduce", nothing),
        **{f"no update, {name}": partial(with_patch, name, torch.optim.SGD, "step", nothing) for name in LAYOUTS},
        **{f"edit, {name}": partial(run, name, edit_one_rank) for name in ("ddp", "tensor")},
        **{
            f"other inputs after {after}, {name}": partial(run, name, partial(feed_by_global_rank, after=after))
            for name in ("tensor", "pipeline")
            for after in (0, 5)
        },
        "stops updating": partial(run, "ddp", stop_updating_after_a_save),
        "left out": partial(run, "zero1", make_optimizer=lambda model: sgd(model.blocks)),
        "turned off": partial(run, "ddp", turned_off),
        "warm-up": partial(run, "zero1", partial(train, steps=9), long_warm_up),
        "rounded away": partial(run, "fsdp", partial(train, steps=5), partial(sgd, rate=1e-9)),
        "gathers statistics first": partial(resting, lambda update: update <= 5),
        "only gathers statistics": partial(resting, lambda update: True),
        "waits by itself": partial(run, "ddp", partial(train, steps=6), waits_by_itself),
        "no gradient": partial(run, "ddp", loss_fn=no_gradient),
        "skipped": partial(run, "ddp", loss_fn=not_finite),
        "edited inputs": partial(run, "pipeline", loss_fn=edits_its_labels),
        "buffers and frozen": partial(run, "ddp", own_buffers_and_frozen_weights),
        "reads": reads_between_checks,
        **{f"buffers, {name}": partial(skipped_step, name) for name in ("ddp", "fsdp", "pipeline")},
        "buffers, fused": partial(skipped_step, "ddp", fused=True),
        "buffers, by hand": partial(skipped_step, "ddp", by_hand=True),
    }
)
