"""Predict clicks from a user's and an advert's ids, with the embedding on parameter servers.

    distcore run -n 2 --set paddle.servers=2 -c examples/paddle/click_model.yaml examples/paddle/click_model.py

The script is the same for --strategy sync, async, geo (with --set paddle.geo_step=4) and heter. It needs a Paddle
that has servers: pip install . './plugins/distcore-paddle[ps]'
"""

import argparse
import os
from pathlib import Path

import numpy as np
import paddle
from paddle import static

import distcore

IDS = 200
WIDTH = 8
APPEAL = np.random.default_rng(0).normal(size=IDS)


def build_loss():
    ids = static.data("ids", [-1, 2], "int64")
    clicked = static.data("clicked", [-1, 1], "float32")
    rows = static.nn.embedding(ids, size=[IDS, WIDTH], is_sparse=True, param_attr="embedding")
    hidden = static.nn.fc(paddle.reshape(rows, [-1, 2 * WIDTH]), 16, activation="tanh")
    return paddle.nn.functional.binary_cross_entropy_with_logits(static.nn.fc(hidden, 1), clicked)


def make_batch(random, size):
    ids = np.stack([random.integers(1, IDS // 2, size), random.integers(IDS // 2, IDS, size)], axis=1)
    return {"ids": ids, "clicked": (APPEAL[ids].sum(axis=1, keepdims=True) > 0).astype("float32")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="batches for each trainer")
    parser.add_argument("--save", help="a folder for the trained model")
    parser.add_argument("--resume", help="a folder that --save wrote")
    arguments = parser.parse_args()

    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy(config=config) as strategy:
        paddle.seed(0)
        trainer = strategy.minimize(build_loss(), paddle.optimizer.Adam(0.01), resume_from=arguments.resume)
        if not strategy.is_worker:
            strategy.serve()
            return
        held_out = make_batch(np.random.default_rng(1), 1000)
        random = np.random.default_rng(2 + strategy.data_rank)
        size = strategy.plan.batch.micro_size or 64
        if strategy.is_main:
            print(f"first loss {trainer.evaluate(held_out):.4f}")
        trainer.train(make_batch(random, size) for _ in range(arguments.steps))
        strategy.barrier()
        if arguments.save:
            trainer.save(arguments.save)
        if strategy.is_main:
            print(f"final loss {trainer.evaluate(held_out):.4f} on {strategy.plan.world_size} trainer(s)")


if __name__ == "__main__":
    main()
