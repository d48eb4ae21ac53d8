"""The network of train.py for the paddle backend. Paddle's Linear holds its weight transposed."""

import paddle
from paddle import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    model.set_state_dict({own: weights[name].T.copy() for name, own in NAMES.items()})
    return model


def make_optimizer(model):
    return paddle.optimizer.Momentum(0.05, 0.9, parameters=model.parameters())


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return paddle.io.TensorDataset([paddle.to_tensor(inputs), paddle.to_tensor(targets)])


def read_weights(state):
    return {name: state[own].numpy().T for name, own in NAMES.items()}
