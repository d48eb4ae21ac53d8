"""Fit a small network on any number of ranks. The result is that of one process.

distcore run -n 2 -c examples/mindspore/data_parallel.yaml examples/mindspore/data_parallel.py
"""

import argparse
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="checkpoint", help="a folder to resume from and save in, if any")
    checkpoint = parser.parse_args().checkpoint or None

    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy("mindspore", config) as strategy:
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        dataset = make_dataset()
        first = engine.evaluate(engine.batches(dataset))
        for _ in engine.train(dataset, epochs=3, checkpoints=checkpoint):
            pass
        final = engine.evaluate(engine.batches(dataset))
        if strategy.is_main:
            print(f"world {strategy.plan.world_size}: first loss {first:.4f}, final loss {final:.4f}")


if __name__ == "__main__":
    main()
