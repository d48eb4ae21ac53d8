"""For stored_run.py: the model and optimizer of released/engine."""

import paddle
from paddle import nn

CONFIG = {"backend": "paddle", "parallel": {"zero_stage": 1}}


def make_model(seed):
    paddle.seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def make_optimizer(model):
    scheduler = paddle.optimizer.lr.StepDecay(0.1, step_size=3, gamma=0.5)
    return paddle.optimizer.Momentum(scheduler, 0.9, parameters=model.parameters()), scheduler


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)
