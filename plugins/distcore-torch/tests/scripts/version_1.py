"""The job whose checkpoints commit b3b8c6c wrote into tests/released: ``version_1.py FOLDER`` on two ranks."""

import sys

import torch
from torch import nn

import distcore

LAYOUTS = {"ddp": {}, "fsdp": {"zero_stage": 3}}
SAVED_AT = 2


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))


def make_optimizer(model, layers=(0, 2)):
    groups = [{"params": model[layer].parameters(), "lr": {0: 0.1, 2: 0.02}[layer]} for layer in layers]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)


def loss_fn(model, rows):
    return nn.functional.mse_loss(model(rows[:, :3]), rows[:, 3:])


def global_batch(step):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(step))


def train(engine, until):
    while engine.steps < until:
        engine.step(global_batch(engine.steps)[engine.strategy.data_rank :: engine.strategy.plan.world_size])


if __name__ == "__main__":
    for name, parallel in LAYOUTS.items():
        with distcore.get_strategy("torch", {"parallel": parallel}) as strategy:
            engine = strategy.prepare(make_model(0), make_optimizer, loss_fn)
            train(engine, SAVED_AT)
            engine.save(f"{sys.argv[1]}/{name}", extra={"plan": strategy.plan, "parallel": strategy.plan.parallel})
