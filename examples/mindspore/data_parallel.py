"""Fit a small network on any number of ranks. The result is that of one process.

distcore run -n 2 -c examples/mindspore/data_parallel.yaml examples/mindspore/data_parallel.py
"""

import os
from pathlib import Path

import mindspore
import numpy as np
from mindspore import nn, ops

import distcore


def make_model():
    mindspore.set_seed(0)
    return nn.SequentialCell(nn.Dense(8, 32), nn.Tanh(), nn.Dense(32, 1))


def make_optimizer(model):
    return nn.SGD(model.trainable_params(), learning_rate=0.05)


def loss_fn(model, inputs, targets):
    return ops.mse_loss(model(inputs), targets)


def make_dataset():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(1280, 8)).astype(np.float32)
    return list(zip(inputs, inputs @ random.normal(size=(8, 1)).astype(np.float32), strict=True))


def main() -> None:
    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy("mindspore", config) as strategy:
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        losses = []
        for batch in engine.batches(make_dataset(), epochs=3):
            losses.append(engine.step(*batch))
            if strategy.should_stop():
                break
        if strategy.is_main:
            print(f"world {strategy.plan.world_size}: first loss {losses[0]:.4f}, final loss {losses[-1]:.4f}")
            print(engine.metrics)


if __name__ == "__main__":
    main()
