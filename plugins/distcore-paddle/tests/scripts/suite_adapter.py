"""EngineSuite's network on Paddle, whose Linear holds its weight transposed."""

import numpy as np
import paddle
from paddle import nn

NAMES = {"w1": "0.weight", "b1": "0.bias", "w2": "2.weight", "b2": "2.bias"}


def make_model(weights):
    arrays = {own: np.array(weights[name], "float32").T.copy() for name, own in NAMES.items()}
    model = nn.Sequential(nn.Linear(*arrays["0.weight"].shape), nn.Tanh(), nn.Linear(*arrays["2.weight"].shape))
    model.set_state_dict(arrays)
    return model


def make_optimizer(model, learning_rate, momentum):
    return paddle.optimizer.Momentum(learning_rate, momentum, parameters=model.parameters())


def loss_fn(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def make_dataset(inputs, targets):
    return paddle.io.TensorDataset([paddle.to_tensor(inputs, "float32"), paddle.to_tensor(targets, "float32")])


def read_weights(state):
    return {name: state[own].numpy().T for name, own in NAMES.items()}


def check_layout(engine):
    """State is sharded only once there is some, which engine_cases.py checks."""
    assert len(engine.model.parameters()) == 4 // engine.strategy.plan.parallel.pipeline_stage


def dropout(inputs):
    return nn.functional.dropout(inputs, 0.25)
