"""EngineSuite's network in torch."""

import torch
from torch import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}
KEYWORDS = {"tensor_plan": {"0": "colwise", "2": "rowwise"}}


def make_model(weights):
    (hidden, inputs), outputs = torch.tensor(weights["w1"]).shape, len(weights["b2"])
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))
    with torch.no_grad():
        for name, own in NAMES.items():
            model.get_parameter(own).copy_(torch.tensor(weights[name]))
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
    parallel, first = engine.strategy.plan.parallel, engine.model[0].weight
    if engine.strategy.plan.world_size > 1 and (parallel.zero_stage > 1 or parallel.model_parallel > 1):
        assert first.to_local().numel() * 2 == first.numel()
    if parallel.zero_stage == 1 and engine.strategy.plan.world_size > 1:
        assert 0 < len(engine.optimizer.param_groups[0]["params"]) < len(NAMES)
    assert first.is_meta == (parallel.pipeline_stage > 1 and not engine.strategy.is_main)
