"""For same_weights.py: dropout, batch normalisation, noise in the loss, and in-batch negatives."""

import mindspore
from mindspore import nn, ops

seed = mindspore.set_seed


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(p=0.25))
        self.attention = nn.MultiheadAttention(4, 1, dropout=0.25, batch_first=True)
        self.head = nn.Dense(8, 2)

    def construct(self, inputs):
        tokens = self.body(inputs).reshape(-1, 2, 4)
        return self.head(self.attention(tokens, tokens, tokens)[0].reshape(-1, 8))


make_model = Network


def make_optimizer(model):
    return nn.SGD(model.trainable_params(), 0.05, 0.5)


def loss_fn(model, inputs, targets):
    scores = ops.matmul(model(inputs) + 0.1 * ops.randn_like(targets), targets.T)
    return ops.cross_entropy(scores, ops.arange(len(scores), dtype=mindspore.int32))


def weights_of(model):
    return model.trainable_params()
