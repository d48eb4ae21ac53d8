"""The network of train.py for the mindspore backend."""

from mindspore import Tensor, nn, ops

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    w1, b1, w2, b2 = (Tensor(weights[name]) for name in NAMES)
    return nn.SequentialCell(nn.Dense(8, 16, w1, b1), nn.Tanh(), nn.Dense(16, 2, w2, b2))


def make_optimizer(model):
    return nn.SGD(model.trainable_params(), learning_rate=0.05, momentum=0.9)


def loss_fn(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return list(zip(inputs, targets, strict=True))


def read_weights(state):
    return {name: state[own].asnumpy() for name, own in NAMES.items()}
