"""Fit a small network on any number of ranks. The result is that of one process.

distcore run -n 2 -c examples/mindspore/data_parallel.yaml examples/mindspore/data_parallel.py
"""

import os
from pathlib import Path

import mindspore
import numpy as np
from mindspore import nn

import distcore

STEPS = 60


def main() -> None:
    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy("mindspore", config) as strategy:
        mindspore.set_seed(0)
        network = nn.SequentialCell(nn.Dense(8, 32), nn.Tanh(), nn.Dense(32, 1))
        optimizer = nn.SGD(network.trainable_params(), learning_rate=0.05)
        step, optimizer = strategy.prepare(nn.WithLossCell(network, nn.MSELoss()), optimizer)

        random = np.random.default_rng(0)
        truth = random.normal(size=(8, 1)).astype(np.float32)
        share = slice(strategy.data_rank, None, strategy.plan.parallel.data_parallel)
        losses = []
        for _ in range(STEPS):
            inputs = random.normal(size=(strategy.plan.batch.global_size or 64, 8)).astype(np.float32)[share]
            loss = step(mindspore.Tensor(inputs), mindspore.Tensor(inputs @ truth))
            losses.append(strategy.all_reduce(float(loss), "mean"))
            if strategy.should_stop():
                break
        if strategy.is_main:
            print(f"world {strategy.plan.world_size}: first loss {losses[0]:.4f}, final loss {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
