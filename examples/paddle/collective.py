"""Train a small classifier with fleet: data parallel, sharded or as a pipeline, as the config says.

    distcore run -n 2 -c examples/paddle/collective.yaml examples/paddle/collective.py

Add --set parallel.zero_stage=1 or --set parallel.pipeline_stage=2: the final loss is the same.
"""

import os
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

import distcore

STEPS, FEATURES, CLASSES = 60, 16, 4


def main():
    config = None if "DISTCORE_CONFIG" in os.environ else Path(__file__).with_suffix(".yaml")
    with distcore.get_strategy(config=config) as strategy:
        plan, loss_fn = strategy.plan, nn.CrossEntropyLoss()
        paddle.seed(0)
        layers = [nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES)]
        if plan.parallel.pipeline_stage > 1:
            model = PipelineLayer(layers, topology=fleet.get_hybrid_communicate_group().topology(), loss_fn=loss_fn)
        else:
            model = nn.Sequential(*layers)
        model, optimizer = strategy.prepare(model, paddle.optimizer.Adam(0.02, parameters=model.parameters()))

        random = np.random.default_rng(0)
        teacher = random.normal(size=(FEATURES, CLASSES))
        for step in range(STEPS):
            batch = random.normal(size=(plan.batch.global_size or 64, FEATURES)).astype("float32")
            share = np.split(batch, plan.parallel.data_parallel)[strategy.data_rank]
            inputs, labels = paddle.to_tensor(share), paddle.to_tensor((share @ teacher).argmax(axis=1))
            loss = strategy.all_reduce(strategy.train_step(model, optimizer, inputs, labels, loss_fn), "mean")
            if strategy.is_main and step % 20 == 0:
                print(f"step {step}: loss {loss:.4f}")
        if strategy.is_main:
            print(f"final loss {loss:.4f} on {plan.world_size} rank(s)")


if __name__ == "__main__":
    main()
