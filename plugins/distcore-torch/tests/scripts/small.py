"""A model of two layers, and what several scripts need to train it on two ranks."""

import torch
from torch import nn

import distcore
from distcore.testing import weight_difference

LAYOUTS = {
    "ddp": {},
    "zero1": {"zero_stage": 1},
    "fsdp": {"zero_stage": 3},
    "tensor": {"model_parallel": 2},
    "pipeline": {"pipeline_stage": 2},
}
PLAN = {"0": "colwise", "2": "rowwise"}


def strategy_in(layout, **config):
    return distcore.get_strategy("torch", {"parallel": LAYOUTS[layout], **config})


def mlp(seed=0, outputs=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def rows(seed, count=8):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def share(strategy, tensor):
    return tensor[strategy.data_rank :: strategy.plan.layout.size("data")]


def energy(model, x):
    return model(x).float().square().mean()


def descend(model, loss):
    model.zero_grad()
    loss.backward()
    sgd(model).step()


def against(engine, expected, initial):
    state = engine.full_state()
    return weight_difference(state, expected.state_dict(), initial.state_dict()) if engine.strategy.is_main else 0.0
