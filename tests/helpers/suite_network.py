"""EngineSuite's network in torch, for the adapters of the backends that are built on it."""

import torch
from torch import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    (hidden, inputs) = torch.tensor(weights["w1"]).shape
    outputs = len(weights["b2"])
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


def dropout(inputs):
    return nn.functional.dropout(inputs, 0.25)
