"""The network of train.py for the torch, deepspeed and lightning backends."""

import torch
from torch import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    model.load_state_dict({own: torch.from_numpy(weights[name]) for name, own in NAMES.items()})
    return model


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return torch.utils.data.TensorDataset(torch.from_numpy(inputs), torch.from_numpy(targets))


def read_weights(state):
    return {name: state[own].numpy() for name, own in NAMES.items()}
