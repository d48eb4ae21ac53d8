"""EngineSuite's network in MindSpore."""

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    w1, b1, w2, b2 = (Tensor(weights[name], mindspore.float32) for name in NAMES)
    return nn.SequentialCell(nn.Dense(*w1.shape[::-1], w1, b1), nn.Tanh(), nn.Dense(*w2.shape[::-1], w2, b2))


def make_optimizer(model, learning_rate, momentum):
    return nn.SGD(model.trainable_params(), learning_rate, momentum)


def loss_fn(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return list(zip(np.array(inputs, np.float32), np.array(targets, np.float32), strict=True))


def read_weights(state):
    return {name: state[own] for name, own in NAMES.items()}


def dropout(inputs):
    return nn.Dropout(p=0.25).set_train()(inputs)
