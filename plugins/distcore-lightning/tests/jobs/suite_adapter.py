"""EngineSuite's network, as a LightningModule."""

import runpy
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

globals().update(runpy.run_path(str(Path(__file__).parents[4] / "tests/helpers/suite_network.py")))
NAMES = {"w1": "up.weight", "b1": "up.bias", "w2": "down.weight", "b2": "down.bias"}
KEYWORDS = {"tensor_plan": {"up": "colwise", "down": "rowwise"}}


class Network(pl.LightningModule):
    def __init__(self, inputs, hidden, outputs):
        super().__init__()
        self.up = nn.Linear(inputs, hidden)
        self.down = nn.Linear(hidden, outputs)

    def forward(self, inputs):
        return self.down(self.up(inputs).tanh())


def make_model(weights):
    model = Network(len(weights["w1"][0]), len(weights["b1"]), len(weights["b2"]))
    with torch.no_grad():
        for name, own in NAMES.items():
            model.get_parameter(own).copy_(torch.tensor(weights[name]))
    return model


def read_weights(state):
    return {name: state[own] for name, own in NAMES.items()}


def check_layout(engine):
    plan = engine.strategy.plan
    weight = engine.model.up.weight
    assert engine.model.fabric == engine.fabric
    assert engine.fabric.global_rank == engine.strategy.environment.global_rank
    assert engine.fabric.world_size == plan.world_size
    if (plan.strategy or "").startswith("deepspeed"):
        assert engine.native.zero_optimization_stage() == plan.parallel.zero_stage
    elif plan.world_size > 1 and (plan.parallel.zero_stage or plan.parallel.model_parallel > 1):
        assert weight.to_local().numel() * 2 == weight.numel()
