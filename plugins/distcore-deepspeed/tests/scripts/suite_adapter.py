"""EngineSuite's network in torch."""

import torch
from torch import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    (hidden, inputs), outputs = torch.tensor(weights["w1"]).shape, len(weights["b2"])
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))
    model.load_state_dict({own: torch.tensor(weights[name]) for name, own in NAMES.items()})
    return model


def make_optimizer(model, learning_rate, momentum):
    return torch.optim.SGD(model.parameters(), learning_rate, momentum)


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return torch.utils.data.TensorDataset(torch.tensor(inputs), torch.tensor(targets))


def read_weights(state):
    return {name: state[own] for name, own in NAMES.items()}


def check_layout(engine):
    plan, first = engine.strategy.plan, engine.model[0].weight
    assert engine.native.zero_optimization_stage() == plan.parallel.zero_stage
    if plan.parallel.zero_stage == 3:
        assert first.ds_tensor.numel() * plan.world_size == first.ds_numel
    assert first.is_meta == (plan.parallel.pipeline_stage > 1 and not engine.strategy.is_main)
