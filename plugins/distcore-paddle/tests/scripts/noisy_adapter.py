"""For same_weights.py: dropout, batch normalisation, noise in the loss, and in-batch negatives."""

import paddle
from paddle import nn

seed = paddle.seed


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 2))


def make_optimizer(model):
    return paddle.optimizer.Momentum(0.02, 0.5, parameters=model.parameters())


def loss_fn(model, inputs, targets):
    scores = (model(inputs) + 0.1 * paddle.randn(targets.shape)) @ targets.T
    return nn.functional.cross_entropy(scores, paddle.arange(len(scores)))


def weights_of(model):
    return [parameter for parameter in model.parameters() if not parameter.stop_gradient]
