"""Train a small classifier: data parallel, sharded or as a pipeline, as the config says.

    distcore run -n 2 -c examples/paddle/collective.yaml examples/paddle/collective.py

Add --set parallel.zero_stage=1 or --set parallel.pipeline_stage=2: the final loss is the same.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import distcore

SAMPLES = 1280
FEATURES = 16
CLASSES = 4


def make_dataset():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(SAMPLES, FEATURES)).astype("float32")
    return list(zip(inputs, (inputs @ random.normal(size=(FEATURES, CLASSES))).argmax(axis=1), strict=True))


def make_model():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES))


def make_optimizer(model):
    return paddle.optimizer.Adam(0.02, parameters=model.parameters())


def loss_fn(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs), labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="checkpoint", help="a folder to resume from and save in, if any")
    checkpoint = parser.parse_args().checkpoint or None

    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy(config=config) as strategy:
        engine = strategy.engine(make_model, make_optimizer, loss_fn)
        dataset = make_dataset()
        for _ in engine.train(dataset, epochs=3, checkpoints=checkpoint):
            pass
        loss = engine.evaluate(engine.batches(dataset))
        if strategy.is_main:
            print(f"final loss {loss:.4f} on {strategy.plan.world_size} rank(s)")


if __name__ == "__main__":
    main()
