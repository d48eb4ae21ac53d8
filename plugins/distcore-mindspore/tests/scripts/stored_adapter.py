"""For stored_run.py: the model and optimizer of released/engine."""

import mindspore
from mindspore import nn, ops

CONFIG = {"backend": "mindspore"}


def make_model(seed):
    mindspore.set_seed(seed)
    return nn.SequentialCell(nn.Dense(3, 4), nn.Tanh(), nn.Dense(4, 1))


def make_optimizer(model):
    rates = [0.1 * 0.5 ** (step // 3) for step in range(15)]
    return nn.Momentum(model.trainable_params(), rates, 0.9)


def loss_fn(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)
